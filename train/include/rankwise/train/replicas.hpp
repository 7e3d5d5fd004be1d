// Replicas, the interface that DataParallel and ShardedDataParallel share. This header is public,
// so that a training loop can accept either kind. Only one thread at a time may use an object, and
// the callback runs on that thread.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <source_location>
#include <string_view>

#include "rankwise/process_group.hpp"
#include "rankwise/train/state.hpp"

namespace rankwise::detail {
class GradientSync;
}

namespace rankwise::train {

/// Runs the steps of data parallelism. Each member computes some of a step's micro-batches, and all
/// members end with the mean gradient over all samples. Only DataParallel and ShardedDataParallel
/// are meant to derive from it.
class Replicas {
 public:
  /// Runs the forward and backward passes of one micro-batch, whose number counts over the whole
  /// group. The gradients are zero when it is called. It must leave in them the sum, not the mean,
  /// over its samples, and return the number of those samples, which may be 0.
  using Backward = std::function<std::int64_t(int micro_batch)>;

  virtual ~Replicas();

  /// Collective: calls `backward` for each of this member's micro-batches. It then sums the
  /// gradients over all members, divides them once by the total number of samples, and leaves the
  /// result in parameters(). Returns that total. If it is 0, the gradients are zero and no
  /// parameter counts as used.
  ///
  /// One object's compute_gradients() may be called from the callback of another. If the group of
  /// one is a part of the other's, both divide by the larger group's total, and the gradients of
  /// both are final when the outer call returns. The option `separate_model` turns that off.
  ///
  /// An idle member gets no callback, so a collective of the model that needs one is a UsageError.
  std::int64_t compute_gradients(const Backward& backward,
                                 CallSite site = std::source_location::current());

  /// Collective: does what compute_gradients() does, but counts the samples on the GPU. On NCCL,
  /// the host then waits only in the first step, and later steps can be captured into a Graph.
  /// Returns the total as an Int64 scalar on the gradients' GPU, or else on the host. It is written
  /// on the current stream, and the next queued step overwrites it.
  ///
  /// The host does not learn which parameters were used. So Parameter::used stays true on a GPU,
  /// while Sgd and AdamW still skip the unused ones.
  ///
  /// Each of the step's calls may block where it is made. So if members make calls with each other
  /// in `backward`, they must all call ready(), or use a unit, between the same two of those.
  Tensor queue_gradients(const Backward& backward, CallSite site = std::source_location::current());

  /// Makes every later step of this object a step of `experts` too, round for round. Their
  /// gradients are summed over their own group, and divided by this object's total of samples. The
  /// callbacks may use both objects, and parameters() and state() include the experts' from now on.
  /// All members must call it, also those whose `experts` have no parameters.
  ///
  /// Throws a UsageError if the two differ in rounds(), if the experts' group has a rank that this
  /// one lacks, if a name is in both, if either has been in such a call before, or if this
  /// object's parameters() or state() has been called. This object keeps the experts' state alive,
  /// and running a step of `experts` itself becomes a UsageError.
  void add_experts(Replicas& experts, CallSite site = std::source_location::current());

  /// Declares that the current micro-batch does not use parameter `name`. Optimizers skip a
  /// parameter that no micro-batch with samples has used in the step, on any member.
  ///
  /// The call is optional: without it, the gradient counts as zero and the parameter is
  /// still updated. It is a UsageError outside the backward callback, or for an unknown or
  /// frozen parameter.
  void unused(std::string_view name);

  /// Returns the parameters that this member's optimizer updates.
  const Parameters& parameters() const;
  /// Returns the state for a checkpoint: the values of parameters(), and the count of steps.
  State state() const;
  /// Returns the number of rounds in a step, which is the same on all members. In each
  /// round, a member computes one micro-batch or is idle. A Pipeline's schedule needs this
  /// many micro-batches.
  int rounds() const;

 protected:
  Replicas(Replicas&&) noexcept;
  Replicas& operator=(Replicas&&) noexcept;

 private:
  friend class DataParallel;
  friend class Pipeline;
  friend class ShardedDataParallel;

  explicit Replicas(std::shared_ptr<detail::GradientSync> sync);
  Tensor step(const Backward& backward, bool queued, CallSite site);
  detail::GradientSync& sync() const { return *sync_; }

  std::shared_ptr<detail::GradientSync> sync_;
};

}  // namespace rankwise::train
