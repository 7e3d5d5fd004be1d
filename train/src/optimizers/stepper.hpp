// The part of a step that Sgd and AdamW share: the checks, the learning rate, and the decision
// which parameters are stepped. That decision is made on each parameter's device, so the host need
// not know it.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <string_view>
#include <vector>

#include "drift/watches.hpp"
#include "optimizers/step_jobs.hpp"
#include "parameters/gradient_status.hpp"
#include "rankwise/detail/group/failure_check.hpp"
#include "rankwise/train/parameter.hpp"

namespace rankwise::detail {

class Stepper {
 public:
  /// A rule for one device, and the tensors there that it reads.
  template <class Rule>
  struct DeviceRule {
    Rule rule;
    std::array<Tensor, 2> tables = {};
  };

  /// The parameters to step on one device. Row i of `updates` holds the update of parameter i.
  struct Planned {
    Tensor updates;
    std::vector<std::size_t> indices;
  };

  /// Throws a UsageError for an invalid parameter. `update_bytes` is the size of a rule's Update.
  /// `options` are all but the learning rate, and serve the simulator's comparison of replicas.
  Stepper(const train::Parameters& parameters, std::size_t update_bytes,
          std::vector<train::OptimizerOption> options, const CallSite& site);

  /// These are the parameters that are not frozen.
  const train::Parameters& parameters() const { return parameters_; }
  /// Returns the devices that hold parameters. The host stands in for the meta device.
  std::vector<Device> devices() const;
  /// Returns a parameter's count of steps, as an Int64 scalar on its device.
  Tensor steps(std::size_t index) const;
  /// Returns the factor by which the step that has begun must multiply a parameter's gradient, as a
  /// Float64 scalar on its device. It is an empty tensor unless the gradient has 16 bits.
  Tensor gradient_factor(std::size_t index) const;

  train::StepWatch& watch() { return watch_; }
  /// Returns the GPU on which the last begin_step() was captured into a graph, or null.
  const Device* captured_on() const { return captured_ ? &memories_.front().device : nullptr; }

  void set_learning_rate(double rate, const CallSite& site);

  /// Checks everything that can throw, and then queues the decisions of a step. `rules` has one
  /// entry for each of devices(), and `condition` may be null.
  template <class Rule>
  std::vector<Planned> begin_step(const std::vector<DeviceRule<Rule>>& rules,
                                  const Tensor* condition, std::string_view what,
                                  const CallSite& site);

 private:
  /// What the kernels of one device need. The last four have a row for each parameter.
  struct DeviceMemory {
    Device device;
    Tensor failed;
    Tensor later_rate;
    Tensor steps;
    Tensor updates;
    // These two are empty unless a gradient on the device has 16 bits.
    Tensor next_factors = {};
    Tensor factors = {};
  };

  /// Scalars on one device by which its kernels skip a whole step. Each may be empty.
  struct Flags {
    Tensor failed;
    Tensor condition;
  };

  /// Lets a GradientGuard find the factor for a parameter's 16-bit gradient.
  void offer_factor(std::size_t index, const CallSite& site);
  /// Queues the decisions for the parameters of `plan`, which are on the device of `memory`.
  template <class Rule>
  void queue_decisions(const DeviceMemory& memory, const DeviceRule<Rule>& rule, const Flags& flags,
                       const Planned& plan, std::string_view what, const CallSite& site) const;
  std::vector<std::size_t> parameters_to_step(std::string_view what, const CallSite& site) const;
  /// Returns whether the step is being captured, and if so keeps track of its graph.
  bool note_capture(std::string_view what, const CallSite& site);
  /// Returns the flag that says whether the world has failed, or an empty tensor.
  Tensor queue_failure_flag() const;

  train::Parameters parameters_;
  std::shared_ptr<GradientStatusTable> statuses_ = GradientStatusTable::of_this_thread();
  FailureCheck failure_check_;
  std::vector<DeviceMemory> memories_;
  std::vector<std::size_t> memory_of_;  // For each parameter, an index into memories_.
  std::vector<std::shared_ptr<GradientFactor>> offered_factors_;
  train::LearningRate rate_;
  train::StepWatch watch_;
  bool captured_ = false;
  std::weak_ptr<void> graphs_;  // It is alive while a graph holds a step.
};

}  // namespace rankwise::detail
