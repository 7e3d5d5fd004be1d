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

/// What DataParallel and ShardedDataParallel have in common: each member computes some of a step's
/// micro-batches, and all end with the mean gradient over every sample.
class Replicas {
 public:
  /// Computes one micro-batch, numbered over the whole group. It finds the gradients zeroed, leaves
  /// in them the sum over its samples, and returns how many samples those were.
  using Backward = std::function<std::int64_t(int micro_batch)>;

  virtual ~Replicas();

  /// Collective: runs this member's micro-batches, and leaves the mean in parameters(). Returns the
  /// number of samples over all members; with none, the gradients are zero.
  std::int64_t compute_gradients(const Backward& backward,
                                 CallSite site = std::source_location::current());

  /// Optional, from within the callback: this micro-batch does not use that parameter. One that no
  /// micro-batch with samples has used is not stepped.
  void unused(std::string_view name);

  /// What this member's optimizer steps.
  const Parameters& parameters() const;
  /// Their values, and the count of steps.
  State state() const;
  /// The micro-batches that this member has room for in a step. A Pipeline's schedule has as many.
  int rounds() const;

 protected:
  Replicas(Replicas&&) noexcept;
  Replicas& operator=(Replicas&&) noexcept;

 private:
  friend class DataParallel;
  friend class Pipeline;
  friend class ShardedDataParallel;

  explicit Replicas(std::unique_ptr<detail::GradientSync> sync);
  detail::GradientSync& sync() const { return *sync_; }

  std::unique_ptr<detail::GradientSync> sync_;
};

}  // namespace rankwise::train
