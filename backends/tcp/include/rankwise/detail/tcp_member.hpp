// This header declares the entry point by which a process takes part in an elastic job, on the
// backend "tcp" or "nccl". run_elastic() calls it. User code must not include it.

#pragma once

#include <functional>
#include <memory>

#include "rankwise/config.hpp"
#include "rankwise/detail/group/elastic_member.hpp"

namespace rankwise::tcp {

/// Starts the world that a generation's config describes, and returns this process's rank in it.
using ConnectRank = std::function<std::shared_ptr<detail::Rank>(const Config&)>;

/// Starts a thread that runs the membership protocol for this process until the result is
/// destroyed. `job` must come from resolve(), and have a rank. Unless the process is a `founder`,
/// it waits for a running job to admit it.
std::unique_ptr<detail::MembershipClient> make_member(const Config& job, bool founder,
                                                      ConnectRank connect_rank);

}  // namespace rankwise::tcp
