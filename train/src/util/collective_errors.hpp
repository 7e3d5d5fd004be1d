// Makes an error on one member of a group an error on all members. Any code in train/ may use it
// for local work between collectives, so that no member is left waiting for one that has failed.
#pragma once

#include <functional>
#include <string>

#include "rankwise/detail/helpers/helper_call.hpp"

namespace rankwise::train {

/// Collective: runs `work`, which must make no communication call. If it throws a CheckpointError,
/// a MismatchError or a UsageError on any member, all members throw the error of the lowest such
/// rank, and the group stays usable.
void run_and_share_error(const detail::HelperCall& call, const std::function<void()>& work);

/// Collective: runs `find` on the group's rank 0, and returns its result or throws its error on
/// all members.
std::string compute_on_root(const detail::HelperCall& call,
                            const std::function<std::string()>& find);

}  // namespace rankwise::train
