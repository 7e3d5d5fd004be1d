// Tells the world's DriftMonitor what data parallelism, the optimizers and the gradient guard do.
// Everything here does nothing unless the rank is simulated and its tensors have values.
//
// The tensors of a virtual GPU are read directly, right after one of the library's kernels has been
// launched. Their values are there by then, so the reading takes no time and is no access.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "drift/history.hpp"
#include "rankwise/process_group.hpp"
#include "rankwise/train/parameter.hpp"

namespace rankwise::train {

/// Declares the replicas whose gradients one object reduces, for as long as it lives.
class ReplicaWatch {
 public:
  /// The replicas of the parameter are on members of `group`, of which `first` is the lowest. All
  /// of them must make this call.
  void add(const ProcessGroup& group, int first, const Parameter& parameter);
  /// Call it at the end of each step that has reduced the gradients. `captured_on` is the GPU that
  /// captures the step into a graph, or null.
  void after_reduction(const Device* captured_on, const CallSite& site) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Records the steps of one optimizer. It finds its rank as this_rank does, on the thread that
/// makes it, or else on the thread that steps.
class StepWatch {
 public:
  /// A parameter that the step may update, and the flag by which its device skips it.
  struct Planned {
    std::size_t index;
    const bool* skipped;
    const double* gradient_factor;  ///< It is null unless the step itself scales the gradient.
  };

  /// `options` are all but the learning rate.
  StepWatch(const Parameters& parameters, std::vector<OptimizerOption> options);

  void set_learning_rate(double rate);
  /// Returns whether the next step is watched. Only then may the next two functions be called.
  bool is_active();
  /// Call these two around the updates of a step, once its decisions are queued. `function` must be
  /// a literal.
  void before_updates(std::vector<Planned> planned, std::string_view function,
                      const Device* captured_on, const CallSite& site) const;
  void after_updates(std::string_view function, const Device* captured_on,
                     const CallSite& site) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Call it before a GradientGuard scales the gradients, with the options that decide its factor.
/// `device` is the one on which the guard has just launched a kernel.
void watch_scaling(const ProcessGroup& group, const std::vector<Tensor>& gradients,
                   std::span<const double> options, const Device& device, const CallSite& site);

}  // namespace rankwise::train
