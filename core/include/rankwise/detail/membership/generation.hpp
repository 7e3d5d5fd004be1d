// Connects the membership protocol with the worlds of its generations: the config of such a world,
// and the error that ends it without ending the job. These are pure functions.

#pragma once

#include <exception>

#include "rankwise/config.hpp"
#include "rankwise/detail/membership/messages.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::detail {

/// The PeerError of a lost rank, and that of a join, which blames no rank. Under run_elastic(), it
/// is the only error that starts a generation.
struct MembershipChange : PeerError {
  using PeerError::PeerError;
};

/// Returns the error with which a generation's world ends for `cause`. The ranks that a timeout
/// blames are frozen or cut off, so that becomes a MembershipChange. Any other cause is unchanged.
std::exception_ptr timeout_as_loss(const std::exception_ptr& cause);

/// Returns the error with which any other world ends for `cause`: a loss is a plain PeerError
/// there.
std::exception_ptr loss_as_peer_error(const std::exception_ptr& cause);

/// Returns a text such as "member 3" or "members 0-2, 5".
std::string format_members(std::vector<int> ids);

/// Returns the config of the world of `view`, without a rank. `job` must come from resolve().
Config config_of_generation(const Config& job, const View& view);

}  // namespace rankwise::detail
