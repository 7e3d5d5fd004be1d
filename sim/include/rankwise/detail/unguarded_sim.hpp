#pragma once

#include "rankwise/config.hpp"

namespace rankwise::sim {

/// connect() without the checks on buffers in flight. Its calls complete by callback, so
/// with_collectives() can stand above it.
Primitives connect_unguarded(const Config& config);

}  // namespace rankwise::sim
