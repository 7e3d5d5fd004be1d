// Pipeline parallelism: each member of a group runs some of the model's layers, and micro-batches
// pass from one to the next. This header is public, and docs/pipelines.md shows its use. Only one
// thread at a time may use a Pipeline, and the callbacks run on that thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <source_location>
#include <span>
#include <string>
#include <vector>

#include "rankwise/train/replicas.hpp"
#include "rankwise/train/schedule.hpp"

namespace rankwise::detail {
class BufferPool;
struct StageOrder;
}  // namespace rankwise::detail

namespace rankwise::train {

/// The tensors of one micro-batch at one stage. The pipeline owns them, and they stay valid from
/// the micro-batch's forward pass to the end of its backward pass. The tensors that a callback
/// fills start as zeros.
struct MicroBatch {
  /// The number of the micro-batch within the step.
  int index = 0;
  /// The previous stage's output. The first stage fills its own, and has one only if it
  /// sets `input_shape`.
  Tensor input;
  /// The result, which `forward` fills. The last stage has one only if it sets `output_shape`.
  Tensor output;
  /// The next stage's `input_gradient`. On the last stage, `loss` fills it.
  Tensor output_gradient;
  /// The gradient of the input, which `backward` fills. The first stage has none.
  Tensor input_gradient;
};

/// Describes this member's part of the model: the shapes at its boundaries, and the callbacks that
/// compute it. A run throws a UsageError if a function that it needs is empty.
///
/// Under an interleaved schedule, it describes one of the member's chunks. The first and the last
/// stage then mean the first and the last piece of the whole model.
struct Stage {
  /// Returns the input's shape for a micro-batch's index. The first stage may leave it empty.
  std::function<Shape(int)> input_shape;
  /// Returns the output's shape for a micro-batch's index. The last stage may leave it empty.
  std::function<Shape(int)> output_shape;
  DType dtype = DType::Float32;  ///< The dtype of the tensors in a MicroBatch.
  std::optional<Device> device;  ///< Their device. The default is the group's.

  /// Computes `output` from `input`.
  std::function<void(const MicroBatch&)> forward;
  /// Runs on the last stage only, right after `forward`, and fills `output_gradient`. The loss must
  /// be a sum over the samples, and the function returns their number. It is optional if the
  /// schedule has no backward passes.
  std::function<std::int64_t(const MicroBatch&)> loss;
  /// Computes `input_gradient` and the parameters' gradients from `output_gradient`. It finds in
  /// the parameters' gradients what this micro-batch's `forward` and `loss` have written there,
  /// and otherwise zeros. It is optional if the schedule has no backward passes.
  std::function<void(const MicroBatch&)> backward;

  /// The names of the parameters whose gradients `forward` or `loss` writes. Only
  /// Pipeline::queue_gradients() with a DataParallel needs them, because it cannot wait for the GPU
  /// to find them. A write to any other gradient is a UsageError there. On NCCL and on a virtual
  /// GPU, after the first queued step, it makes the optimizers skip their steps until a later step
  /// throws that error. On a GPU without values, compute_gradients() goes by this list too.
  std::vector<std::string> forward_gradients;
  /// The names of the parameters that this chunk uses, among them the experts'. Only a training
  /// step with several chunks reads them. Each trained parameter must then be listed by at least
  /// one chunk, and a write to a gradient that the chunk does not list is a UsageError.
  std::vector<std::string> parameters;
};

/// Runs micro-batches through the members of a group, where the member of rank s is stage s. The
/// transfers between stages overlap with the callbacks. They are never matched with transfers that
/// the callbacks make themselves.
///
/// Each function that takes a Stage also takes a vector, with a Stage for each of this member's
/// chunks in the schedule. Chunk c of stage s is piece c * stages + s of the model.
class Pipeline {
  using Here = std::source_location;

 public:
  /// Collective: all members must pass the same schedule, or they get a MismatchError. Throws a
  /// UsageError if the schedule does not have one stage for each member, breaks the rules of
  /// Schedule, or would deadlock.
  Pipeline(ProcessGroup group, const Schedule& schedule, CallSite site = Here::current());
  Pipeline(Pipeline&&) = default;
  Pipeline& operator=(Pipeline&&) = default;

  /// Collective over the pipeline and over the group of `replicas`: runs one training step as
  /// Replicas::compute_gradients() does, with the stage's `backward` as the callback. Returns the
  /// step's number of samples, which is the same on every stage.
  ///
  /// The schedule must have replicas.rounds() forward passes and as many backward passes in each
  /// chunk. All stages of one pipeline need the same rank in their replicas' groups.
  /// MicroBatch::index is the number that the replicas give to the micro-batch.
  ///
  /// Parameters that have the same name on several stages are tied, and the step sums their
  /// gradients over those stages. The first step throws a MismatchError if they differ in their
  /// values, dtypes or shapes, or in how they are sharded.
  std::int64_t compute_gradients(Replicas& replicas, const Stage& stage,
                                 CallSite site = Here::current());
  /// The same, with a Stage for each of this member's chunks.
  std::int64_t compute_gradients(Replicas& replicas, const std::vector<Stage>& chunks,
                                 CallSite site = Here::current());
  /// Collective: does what compute_gradients() does without making the host wait, as
  /// Replicas::queue_gradients() does. Each of the pipeline's transfers may then block where it is
  /// made. So a callback must not wait for a transfer of its own from a later pass of another
  /// stage, or for any from a later stage.
  Tensor queue_gradients(Replicas& replicas, const Stage& stage, CallSite site = Here::current());
  /// The same, with a Stage for each of this member's chunks.
  Tensor queue_gradients(Replicas& replicas, const std::vector<Stage>& chunks,
                         CallSite site = Here::current());

  /// Collective: runs the callbacks in the order of the schedule, and neither zeroes nor reduces
  /// the parameters' gradients. Returns the sum of the numbers that `loss` returned. Without
  /// backward passes only the last stage learns that sum, and the others return 0.
  std::int64_t run(const Stage& stage, CallSite site = Here::current());
  /// The same, with a Stage for each of this member's chunks.
  std::int64_t run(const std::vector<Stage>& chunks, CallSite site = Here::current());
  /// Collective: does what run() does without making the host wait, under the rule of
  /// queue_gradients(). The sum is an Int64 scalar on the stage's GPU, or else on the host. The
  /// next queue_run() overwrites it.
  Tensor queue_run(const Stage& stage, CallSite site = Here::current());
  /// The same, with a Stage for each of this member's chunks.
  Tensor queue_run(const std::vector<Stage>& chunks, CallSite site = Here::current());

  /// Returns the peak size in bytes of the buffers behind the MicroBatch tensors. Meta tensors
  /// count too.
  std::size_t bytes() const;

 private:
  Tensor step(Replicas& replicas, std::span<const Stage> chunks, bool queued, CallSite site);
  Tensor run_passes(std::span<const Stage> chunks, bool queued, CallSite site);

  ProcessGroup group_;  // A private group with the members of the constructor's.
  std::shared_ptr<const detail::StageOrder> order_;
  std::shared_ptr<detail::BufferPool> pool_;
  std::shared_ptr<detail::BufferPool> counts_pool_;
  Tensor queued_total_;
  bool has_queued_ = false;
};

}  // namespace rankwise::train
