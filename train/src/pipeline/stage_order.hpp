// Checks that a pipeline's schedule can run, and orders each stage's transfers among its passes.
// Only the code in pipeline/ uses it. It is pure arithmetic, so the stages agree without any
// communication.
//
// A dry run times the schedule, with 4 units for a forward pass, 8 for a backward pass, and 1 for a
// transfer. If transfers took no time, an interleaved stage would expect each gradient only at the
// moment when it needs it, and so would post the receive too late to overlap it. All passes of all
// stages are sorted by their ends, and each transfer comes right after the pass that produces it.
// Every stage keeps to that one order, so the transfers cannot deadlock even if each blocks where
// it is made, and a queued step may launch each at once. A receive thereby comes before the pass
// during which its data is expected, and overlaps with that pass.
#pragma once

#include <vector>

#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/train/schedule.hpp"

namespace rankwise::detail {

/// What one stage does in each step. The struct is in `detail` because a public header names it.
struct StageOrder {
  int chunks = 1;
  int micro_batches = 0;
  bool has_backward = false;
  std::vector<train::Action> actions;
  /// For each action, the actions whose receives the stage posts before it, in order.
  std::vector<std::vector<train::Action>> receives;
};

}  // namespace rankwise::detail

namespace rankwise::train {

inline bool is_forward(const Action& action) { return action.pass == Action::Pass::Forward; }

/// Returns the order of the caller's stage. Refuses a schedule that the members of the call's group
/// cannot run to its end.
detail::StageOrder order_stage(const Schedule& schedule, const detail::HelperCall& call);

}  // namespace rankwise::train
