#pragma once

#include "rankwise/config.hpp"

namespace rankwise::sim {

/// The Backend "sim": a new simulated world. Each primitive needs a thread of its own, and an
/// i-call completes only in its wait, so nothing but the rank itself may stand above one.
Primitives connect(const Config& config);

/// The same without the checks on buffers in flight. Its calls complete by callback, so
/// with_collectives() can stand above it.
Primitives connect_unguarded(const Config& config);

}  // namespace rankwise::sim
