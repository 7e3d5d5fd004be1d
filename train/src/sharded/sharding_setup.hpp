// Turns the options of ShardedDataParallel into the groups and settings that its units share. Only
// its constructor uses this.
#pragma once

#include <vector>

#include "sharded/sharded_unit.hpp"
#include "step/micro_batch_assignment.hpp"

namespace rankwise::train {

/// Throws a UsageError for a ZeRO stage or a prefetch that is out of range.
AssignmentOptions assignment_options_of(const ProcessGroup& group, const ShardingOptions& options);

/// Collective: checks that the declarations are valid, and that all members have the same units and
/// options. Then it splits the group.
ShardResources make_resources(const ProcessGroup& group, const std::vector<Unit>& units,
                              const ShardingOptions& options, int rounds, const CallSite& site);

}  // namespace rankwise::train
