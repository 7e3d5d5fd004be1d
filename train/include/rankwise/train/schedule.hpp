// Pipeline schedules, which list the forward and backward passes of each stage in order. This
// header is public. A schedule is plain data: make one with a function below or write your own, and
// pass it to Pipeline.
#pragma once

#include <vector>

namespace rankwise::train {

/// The forward or backward pass of one micro-batch through one chunk of a stage.
struct Action {
  /// The direction of a pass.
  enum class Pass { Forward, Backward };

  Pass pass = Pass::Forward;  ///< Which of the two passes the stage runs.
  int micro_batch = 0;        ///< Counts from 0 within one step of this pipeline.
  /// Counts from 0 within the stage. Chunk c of stage s is piece c * stages + s of the model.
  int chunk = 0;

  bool operator==(const Action&) const = default;
};

/// For each stage of a pipeline, its actions in one step. All stages have equally many chunks. A
/// chunk runs its forward passes in rising order of micro-batch, and its backward passes too, each
/// after its forward pass. All chunks run the same number of forward passes, and either as many
/// backward passes or none.
///
/// The functions below throw a UsageError unless their arguments are above 0, with a product of at
/// most 2^24.
using Schedule = std::vector<std::vector<Action>>;

/// Returns the GPipe schedule: all forward passes, and then all backward passes. Each stage holds
/// the activations of every micro-batch at once.
Schedule gpipe(int stages, int micro_batches);
/// Returns the 1F1B schedule, in which forward and backward passes alternate once the pipeline is
/// full. It has the same bubble as GPipe, but stage s holds the activations of at most
/// `stages - s` micro-batches.
Schedule one_f_one_b(int stages, int micro_batches);
/// Returns Megatron-LM's interleaved 1F1B schedule, in which each stage has `chunks` pieces of the
/// model. If `micro_batches` is a multiple of `stages`, a stage is idle for 1 / `chunks` of the
/// time that it is under 1F1B. With one chunk, it is one_f_one_b().
Schedule interleaved_one_f_one_b(int stages, int micro_batches, int chunks);
/// Returns a schedule without backward passes, for evaluation.
Schedule forward_only(int stages, int micro_batches, int chunks = 1);

}  // namespace rankwise::train
