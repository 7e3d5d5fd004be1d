#pragma once

#include "rankwise/config.hpp"

namespace rankwise::sim {

/// A Backend that runs core's collectives from transfers over the simulator's strict send and recv,
/// which shows that those algorithms rely on no buffering. It does not look for races.
Primitives connect_transfers(const Config& config);

}  // namespace rankwise::sim
