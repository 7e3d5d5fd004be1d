#pragma once

// Both follow PyTorch's definitions, take float32 and float64 parameters, and skip frozen and
// unused ones. Each element is stepped on its own, so the bits do not depend on how the parameters
// are laid out. They keep views of the parameters.

#include <vector>

#include "rankwise/train/state.hpp"

namespace rankwise::train {

/// None is below 0, and the momentum is below 1.
struct SgdOptions {
  double learning_rate = 0.01;
  double momentum = 0;
  double weight_decay = 0;
};

/// velocity = momentum * velocity + (gradient + weight_decay * value); value -= rate * velocity
class Sgd {
 public:
  explicit Sgd(const Parameters& parameters, SgdOptions options = {});
  Sgd(Sgd&&) = default;
  Sgd& operator=(Sgd&&) = default;

  /// For the next steps, at least 0.
  void set_learning_rate(double rate);
  /// Moves the values by their gradients. It makes no call on any group.
  void step();
  /// What it remembers, without the options and the learning rate.
  State state() const;

 private:
  Parameters parameters_;
  SgdOptions options_;
  std::vector<Tensor> velocities_;
};

/// None is below 0, and the betas are below 1.
struct AdamWOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
};

/// Adam with bias correction, and weight decay that bypasses the moments.
class AdamW {
 public:
  explicit AdamW(const Parameters& parameters, AdamWOptions options = {});
  AdamW(AdamW&&) = default;
  AdamW& operator=(AdamW&&) = default;

  /// For the next steps, at least 0.
  void set_learning_rate(double rate);
  /// Moves the values by their gradients. It makes no call on any group.
  void step();
  /// What it remembers, without the options and the learning rate.
  State state() const;

 private:
  Parameters parameters_;
  AdamWOptions options_;
  std::vector<Tensor> means_;
  std::vector<Tensor> squares_;
  std::vector<Tensor> steps_;
};

}  // namespace rankwise::train
