#pragma once

#include <cstdint>
#include <functional>
#include <rankwise/train/parameter.hpp>
#include <span>

#include "dataset.hpp"

/// 784-128-10, with ReLU and cross-entropy. It knows nothing of ranks.
class Mlp {
 public:
  explicit Mlp(std::uint64_t seed);

  const rankwise::train::Parameters& parameters() const { return parameters_; }

  /// Sets the gradients to their sums over these images, and returns the sum of the losses. Calls
  /// `ready` with each parameter's name as soon as its gradient is done.
  double backward(const Images& images, std::span<const std::int64_t> indices,
                  const std::function<void(const char*)>& ready);

  double accuracy(const Images& images) const;

 private:
  rankwise::train::Parameters parameters_;
};
