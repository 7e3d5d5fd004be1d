// Tells each member of a load where its own elements are stored. Only the group's rank 0 reads the
// whole manifest, so that the time and memory of a load grow linearly with the world.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/format/manifest.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/train/state.hpp"

namespace rankwise::train {

/// Returns the names and pieces that a member wants, as a message for plan_loads().
std::string pack_wanted(const State& state);

/// Throws a UsageError if a member's tensor has doubtful padding, and the members do not hold that
/// whole tensor between them. Its part is then wrong, and a load would leave elements unchanged.
void require_true_padding(const detail::HelperCall& call, const std::vector<std::string>& wanted);

/// Returns for each member a packed manifest with the stored pieces that it may need. The result is
/// empty for member 0, and for members that need so much of the manifest that they should read it
/// themselves.
std::vector<std::string> plan_loads(const Manifest& manifest,
                                    const std::vector<std::string>& wanted);

}  // namespace rankwise::train
