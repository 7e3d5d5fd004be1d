#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <source_location>
#include <vector>

#include "rankwise/process_group.hpp"
#include "rankwise/train/state.hpp"

namespace rankwise::train {

/// For a GradientGuard. All members give the same.
struct GuardOptions {
  /// Gradients of a larger norm are scaled down to this one.
  double max_norm = std::numeric_limits<double>::infinity();
  /// For float16: the first factor on the loss. It halves after a step that overflowed, down to 1.
  std::optional<double> loss_scale;
  /// It doubles after so many steps in a row that did not.
  std::int64_t growth_interval = 2000;
};

/// Stands between the gradients and the optimizer: `if (guard.admit()) optimizer.step();`
class GradientGuard {
  using Here = std::source_location;

 public:
  /// Collective over a group that holds the whole model, such as the world. By their names and
  /// parts it finds the parameters that are replicas, so that each element counts once. Replicas
  /// whose values differ are a MismatchError.
  GradientGuard(ProcessGroup group, const Parameters& parameters, GuardOptions options = {},
                CallSite site = Here::current());
  GradientGuard(GradientGuard&&) = default;
  GradientGuard& operator=(GradientGuard&&) = default;

  /// Collective: takes the loss scale out of the gradients, and clips them. False on all members if
  /// any gradient is infinite or NaN.
  [[nodiscard]] bool admit(CallSite site = Here::current());

  /// What admit() last found, before clipping. Its bits do not depend on the layout.
  double norm() const { return norm_; }
  /// Multiply the loss's gradient by it. Without the option it is 1.
  double loss_scale() const;
  /// The loss scale and its count of good steps; without that option, nothing.
  State state() const;

 private:
  ProcessGroup group_;
  GuardOptions options_;
  std::vector<Tensor> gradients_;
  std::vector<Tensor> counted_;  // In the norm, by this member.
  std::vector<Tensor> uncounted_;
  Tensor scale_;
  Tensor good_steps_;
  double norm_ = 0;
};

}  // namespace rankwise::train
