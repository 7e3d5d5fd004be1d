// Gradient clipping by the global norm and dynamic loss scaling, like PyTorch's clip_grad_norm_ and
// GradScaler, for any layout of the model. This header is public, and docs/training.md shows its
// use. Only one thread at a time may use an object.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <vector>

#include "rankwise/process_group.hpp"
#include "rankwise/train/state.hpp"

namespace rankwise::detail {
struct GradientReplica;
struct HelperCall;
class GradientStatusTable;
}  // namespace rankwise::detail

namespace rankwise::train {

/// The options of GradientGuard. All members must pass the same values.
struct GuardOptions {
  /// If the gradients' global L2 norm is larger, they are scaled down to this one. It is above 0.
  double max_norm = std::numeric_limits<double>::infinity();
  /// The initial loss scale for float16 training, which is finite and at least 1. The scale halves
  /// after each step that overflows, but not below 1. If it is empty, the loss is not scaled.
  std::optional<double> loss_scale;
  /// The loss scale doubles after this many consecutive steps without an overflow. It is at
  /// least 1.
  std::int64_t growth_interval = 2000;
};

/// Unscales and clips the gradients before the optimizer's step, and detects overflow. It keeps
/// views of the gradients, and takes the parameters that the optimizers take.
///
/// It never writes a 16-bit gradient, in which small values would underflow. It hands its factor to
/// the Sgd or AdamW that holds the gradient, whose next step applies the factor in float32.
///
///     if (guard.admit()) optimizer.step();
///     optimizer.step_if(guard.admit_on_stream());  // The same, but the host waits for no GPU.
class GradientGuard {
  using Here = std::source_location;

 public:
  /// Collective over a group whose members hold the whole model between them, such as the world.
  /// It finds replicated parameters by their names and parts, so that each element counts once in
  /// the norm.
  ///
  /// Throws a MismatchError if the values of replicas differ, if the parts of a parameter leave a
  /// gap or overlap, or if the members' options differ. Throws a UsageError for invalid options or
  /// an invalid parameter.
  GradientGuard(ProcessGroup group, const Parameters& parameters, GuardOptions options = {},
                CallSite site = Here::current());
  GradientGuard(GradientGuard&&) = default;
  GradientGuard& operator=(GradientGuard&&) = default;

  /// Collective: divides the gradients by the loss scale, clips them to `max_norm`, updates the
  /// loss scale and returns true. If any gradient on any member is infinite or NaN, it instead
  /// leaves the gradients unchanged, halves the loss scale and returns false on all members. The
  /// caller must then skip the optimizer's step. On a GPU without values, it always returns true.
  ///
  /// Throws a MismatchError if the gradients of replicas differ by more than rounding explains, as
  /// those of shards without a `part` do. Gradients on a GPU must be copied to the host for that,
  /// so they are compared only in steps 1, 2, 4, 8 and so on. If such a step overflows, the
  /// next one takes its place.
  ///
  /// With `max_norm` or `loss_scale`, it throws a UsageError for a 16-bit gradient that no Sgd or
  /// AdamW holds, or that another guard scales.
  [[nodiscard]] bool admit(CallSite site = Here::current());
  /// Collective: does what admit() does on the current stream, and returns its result as a Bool
  /// scalar, which the next call overwrites. With all gradients on a GPU, the host waits for that
  /// GPU only in the steps that compare replicas. It can be captured into a CUDA graph, and then
  /// compares nothing.
  [[nodiscard]] Tensor admit_on_stream(CallSite site = Here::current());

  /// Returns the global norm that the last admit() measured, after unscaling and before clipping.
  /// Its bits do not depend on how the gradients are split among the members. With gradients
  /// on a GPU, it waits for the current stream.
  double norm(const CallSite& site = Here::current()) const;
  /// Returns the current loss scale, by which the backward pass must multiply the gradient of the
  /// loss. Without the option `loss_scale`, it is 1. On a GPU without values, it never changes.
  /// With gradients on a GPU, it waits for the current stream.
  double loss_scale(const CallSite& site = Here::current()) const;
  /// Returns norm() as a Float64 scalar, without waiting. It is a read-only view of the guard's
  /// memory, which is on the GPU if the gradients are.
  Tensor norm_tensor() const;
  /// Returns loss_scale() as a Float64 scalar, in the same way as norm_tensor().
  Tensor loss_scale_tensor() const;
  /// Returns the state for a checkpoint: the loss scale, and the count of steps towards its next
  /// doubling. Without the option `loss_scale`, the state is empty.
  State state() const;

 private:
  /// Agrees with the other members on where the work is done, and allocates its memory.
  void place(const detail::HelperCall& call);
  /// Returns the handle of its last collective.
  CommHandle queue_admit(CallSite site);
  /// Returns the optimizers' factors for the 16-bit gradients.
  std::vector<Tensor> optimizers_factors(const detail::HelperCall& call) const;
  void compare_replicas(const detail::HelperCall& call, CommHandle& norm_call);

  ProcessGroup group_;
  GuardOptions options_;
  std::vector<Tensor> gradients_;
  std::shared_ptr<const std::vector<std::string>> names_;  // One for each gradient.
  std::vector<Tensor> counted_;    // The gradients that this member adds to the norm.
  std::vector<Tensor> uncounted_;  // The replicas that another member adds.
  std::shared_ptr<const std::vector<detail::GradientReplica>> replicas_;
  std::shared_ptr<const detail::GradientStatusTable> statuses_;
  // The next three say what any of the members has.
  bool gpu_gradients_ = false;
  bool host_replicas_ = false;
  bool gpu_replicas_ = false;
  std::uint64_t step_ = 1;
  Tensor values_;  // The bytes of a GuardValues.
  Tensor scratch_;
};

}  // namespace rankwise::train
