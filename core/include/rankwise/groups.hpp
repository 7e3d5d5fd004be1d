#pragma once

#include <optional>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/process_group.hpp"

namespace rankwise {

/// Collective on `parent`: the group of these of its members, in this order. A caller that is not
/// listed joins none.
///
/// Those on one list must all pass that list, and the others may pass any: so one call can make
/// several groups. If they do not, all throw a MismatchError, and `parent` stays usable.
std::optional<ProcessGroup> new_group(const ProcessGroup& parent, const std::vector<int>& ranks,
                                      std::string name = {},
                                      CallSite site = std::source_location::current());

/// The latest group that this rank has joined under that name, given any group of its world. The
/// name "world" always means the world. A named group is kept until the world ends.
std::optional<ProcessGroup> find_group(const ProcessGroup& any, std::string_view name);

}  // namespace rankwise
