#pragma once

#include "rankwise/config.hpp"

namespace rankwise::sim {

/// A Backend: a new simulated world. Each primitive needs a thread of its own. "sim" is this, plus
/// the checks on buffers in flight.
Primitives connect(const Config& config);

}  // namespace rankwise::sim
