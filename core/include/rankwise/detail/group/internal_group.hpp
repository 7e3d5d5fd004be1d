// Gives the training library groups of its own, whose calls can never be matched with the
// program's, and a few facts that only core knows. It is no part of the public interface.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/detail/text.hpp"
#include "rankwise/process_group.hpp"

namespace rankwise::detail {

/// Returns the group of the world's ranks `members` for this `purpose`, without communicating.
/// `any` is any group of the caller, which must be among the members. The group is made at the
/// first request, under the `name` that errors and traces show, and is kept until the world ends.
ProcessGroup internal_group(const ProcessGroup& any, std::string_view purpose,
                            const std::vector<int>& members, const std::string& name);

/// Returns Group::id.
std::uint64_t id_of(const ProcessGroup& group);

/// Returns the members' ranks in the world, in the order of the group.
const std::vector<int>& global_ranks(const ProcessGroup& group);

/// Returns whether the group runs on the simulator.
bool is_simulated(const ProcessGroup& group);
/// Returns whether the simulator plays only some ranks of the group's world.
bool has_absent_ranks(const ProcessGroup& group);

}  // namespace rankwise::detail
