#pragma once

#include "rankwise/config.hpp"

namespace rankwise::sim {

/// The "sim" Backend: a new simulated world. Each primitive needs a thread of its own.
Primitives connect(const Config& config);

}  // namespace rankwise::sim
