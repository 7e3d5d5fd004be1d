#pragma once

// Both follow PyTorch's definitions, take float32 and float64 parameters, and skip frozen and
// unused ones. Each element is stepped on its own, so the bits do not depend on how the parameters
// are laid out. Their state() has what they remember, without the options and the learning rate.

#include <vector>

#include "rankwise/train/state.hpp"

namespace rankwise::train {

struct SgdOptions {
  double learning_rate = 0.01;
  double momentum = 0;
  double weight_decay = 0;
};

/// velocity = momentum * velocity + (gradient + weight_decay * value); value -= rate * velocity
class Sgd {
 public:
  explicit Sgd(const Parameters& parameters, SgdOptions options = {});

  void set_learning_rate(double rate);
  void step();
  State state() const;

 private:
  Parameters parameters_;
  SgdOptions options_;
  std::vector<Tensor> velocities_;
};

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

  void set_learning_rate(double rate);
  void step();
  State state() const;

 private:
  Parameters parameters_;
  AdamWOptions options_;
  std::vector<Tensor> means_;
  std::vector<Tensor> squares_;
  std::vector<Tensor> steps_;
};

}  // namespace rankwise::train
