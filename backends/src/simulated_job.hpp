// Runs all members of an elastic job on the simulator. run_elastic() and explore() use it.

#pragma once

#include "rankwise/run.hpp"

namespace rankwise::detail {

/// Returns if the job's last generation has finished, whatever has become of the other members.
/// Otherwise it throws the error that has ended the job, which is a MembershipChange if too few
/// members were left. `job` must come from resolve(), with `elastic` set.
void run_simulated_job(const Config& job, const ElasticMain& rank_main);

}  // namespace rankwise::detail
