#pragma once

#include <vector>

namespace rankwise::train {

/// One pass of one micro-batch, which counts from 0 within the pipeline's step.
struct Action {
  enum class Pass { Forward, Backward };

  Pass pass = Pass::Forward;
  int micro_batch = 0;

  bool operator==(const Action&) const = default;
};

/// For each stage of a pipeline, what it does in a step. A stage takes the micro-batches in rising
/// order, both forward and backward.
using Schedule = std::vector<std::vector<Action>>;

/// All forward passes, then all backward ones. A stage holds every micro-batch's activations.
Schedule gpipe(int stages, int micro_batches);
/// In turn, once the pipeline is full. It is as fast, and stage s holds at most stages - s.
Schedule one_f_one_b(int stages, int micro_batches);
/// No backward passes, for evaluation.
Schedule forward_only(int stages, int micro_batches);

}  // namespace rankwise::train
