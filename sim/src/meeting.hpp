#pragma once

#include <functional>
#include <vector>

#include "race_guard.hpp"
#include "rankwise/detail/posted.hpp"

namespace rankwise::sim {

using detail::Posted;

/// Calls that have found each other: a send and then its receive, or the collective of each member
/// of a group, in the group's order.
using Meeting = std::vector<Posted>;

/// Throws a MismatchError unless the calls agree.
void check_agreement(const Meeting& meeting);

/// Throws a RaceError if a member writes memory that another uses.
void check_own_memory(const Meeting& meeting,
                      const std::function<const Originals&(int rank)>& originals);

/// Writes every call's output.
void move_data(const Meeting& meeting);

}  // namespace rankwise::sim
