// The SGD and AdamW optimizers, which follow PyTorch's definitions and skip frozen and unused
// parameters. They keep views of the parameters, whose values must be float32 or float64. Each
// element is updated on its own, so the results do not depend on how the parameters are split among
// ranks.
//
// A parameter with a working_value may have a 16-bit gradient. The kernel that steps it widens the
// gradient, updates the float32 value, and writes the rounded result to the working_value.
//
// On NCCL, a step on the GPU changes nothing if a call before it has failed. If the host already
// knows of the failure, the step throws the world's error. Under run_elastic(), a step within a
// commit's update or in a CUDA graph always takes effect.
//
// On the simulator, steps after which the replicas of a parameter differ give a warning, or a
// TrainingError under Config::Sim::strict. docs/drift.md has the rule.
//
// This header is public, and only one thread at a time may use an object.
#pragma once

#include <memory>
#include <source_location>
#include <string_view>
#include <vector>

#include "rankwise/call_site.hpp"
#include "rankwise/train/state.hpp"

namespace rankwise::detail {
class PowerTable;
class Stepper;
}  // namespace rankwise::detail

namespace rankwise::train {

/// The options of Sgd. All are finite and at least 0, and the momentum is below 1.
struct SgdOptions {
  double learning_rate = 0.01;  ///< The rate until set_learning_rate() changes it.
  double momentum = 0;          ///< The share of the velocity that a step keeps.
  double weight_decay = 0;      ///< The factor by which the value is added to the gradient.
};

/// Stochastic gradient descent with momentum and weight decay. A step computes:
///
///     velocity = momentum * velocity + (gradient + weight_decay * value)
///     value -= learning_rate * velocity
class Sgd {
 public:
  /// Allocates a zeroed velocity for each parameter, unless the momentum is 0. Throws a UsageError
  /// for an option out of range or an invalid parameter, such as one with a 16-bit value.
  explicit Sgd(const Parameters& parameters, SgdOptions options = {},
               const CallSite& site = std::source_location::current());
  Sgd(Sgd&&) = default;
  Sgd& operator=(Sgd&&) = default;

  /// Sets the learning rate of the following steps. It must be finite and at least 0. While a
  /// CUDA graph holds a step, the change is queued on the current stream, which must be the one
  /// that launches the graph. During a capture, it throws a UsageError.
  void set_learning_rate(double rate, const CallSite& site = std::source_location::current());
  /// Updates the values from their gradients, on a GPU on the current stream. It makes no
  /// communication call. On the simulator, it throws a RaceError and changes nothing if a call in
  /// flight uses a value or writes a gradient.
  void step(CallSite site = std::source_location::current());
  /// Steps only if `condition`, which is one Bool, is true. A condition on the parameters' GPU is
  /// read by the kernels, so the host does not wait for it. One without a value, under the device
  /// "meta", counts as true.
  void step_if(const Tensor& condition, CallSite site = std::source_location::current());
  /// Returns the state for a checkpoint: the velocities, but not the options or the learning rate.
  State state() const;

 private:
  void queue_step(const Tensor* condition, std::string_view what, const CallSite& site);

  std::shared_ptr<detail::Stepper> stepper_;
  SgdOptions options_;
  std::vector<Tensor> velocities_;
};

/// The options of AdamW. All are finite and at least 0, and the betas are below 1.
struct AdamWOptions {
  double learning_rate = 1e-3;  ///< The rate until set_learning_rate() changes it.
  double beta1 = 0.9;           ///< The decay of the gradient's running mean.
  double beta2 = 0.999;         ///< The decay of the running mean of its square.
  double epsilon = 1e-8;        ///< The term that is added to the denominator.
  double weight_decay = 0.01;   ///< A step multiplies the value by 1 - rate * weight_decay.
};

/// Adam with bias correction and decoupled weight decay.
class AdamW {
 public:
  /// Allocates two zeroed moments for each parameter. Throws a UsageError for an option out of
  /// range or an invalid parameter, such as one with a 16-bit value.
  explicit AdamW(const Parameters& parameters, AdamWOptions options = {},
                 const CallSite& site = std::source_location::current());
  AdamW(AdamW&&) = default;
  AdamW& operator=(AdamW&&) = default;

  /// Sets the learning rate of the following steps, under the rules of Sgd::set_learning_rate().
  void set_learning_rate(double rate, const CallSite& site = std::source_location::current());
  /// Updates the values and the moments from the gradients, under the rules of Sgd::step().
  void step(CallSite site = std::source_location::current());
  /// Steps only if `condition`, which is one Bool, is true, under the rules of Sgd::step_if().
  void step_if(const Tensor& condition, CallSite site = std::source_location::current());
  /// Returns the state for a checkpoint: each parameter's moments and count of steps, but not the
  /// options or the learning rate.
  State state() const;

 private:
  void queue_step(const Tensor* condition, std::string_view what, const CallSite& site);

  std::shared_ptr<detail::Stepper> stepper_;
  AdamWOptions options_;
  std::vector<Tensor> means_;    // The first moments.
  std::vector<Tensor> squares_;  // The second moments.
  // The tables of beta1 and beta2, for one device after another.
  std::vector<std::shared_ptr<const detail::PowerTable>> powers_;
};

}  // namespace rankwise::train
