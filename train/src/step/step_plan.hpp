// What Replicas and Pipeline ask a GradientSync to run in one step. It is plain data.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "rankwise/process_group.hpp"

namespace rankwise::train {

/// One call of the user's code within a step: the forward pass of a round through one chunk, its
/// backward pass, or both. Without a pipeline, each round has one StepPass that does both. A round
/// ends with the backward pass of chunk 0.
struct StepPass {
  int round = 0;
  bool forward = true;
  bool backward = true;
  int chunk = 0;
};

/// The names that a Stage lists.
struct ChunkNames {
  std::span<const std::string> parameters;
  std::span<const std::string> forward_gradients;
};

/// What a step runs. All members must give the same passes, in the same order.
struct StepPlan {
  std::span<const StepPass> passes;
  /// Whether this is queue_gradients(), in which the host must not wait.
  bool queued = false;
  /// In a pipeline, its stages. The step is then also collective over them, and sums the gradients
  /// of weights that are tied across them.
  std::optional<ProcessGroup> stages;
  /// In a pipeline, an entry for each of this member's chunks.
  std::span<const ChunkNames> chunks;
};

/// Returns the name of the public function that runs such a step.
inline const char* step_name(bool queued) {
  return queued ? "queue_gradients" : "compute_gradients";
}

}  // namespace rankwise::train
