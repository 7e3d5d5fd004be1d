#pragma once

// A 784-128-10 network, with ReLU and cross-entropy. It knows nothing of ranks, and owns no
// parameters: it borrows each layer's weight and bias when it needs them.

#include <cstdint>
#include <functional>
#include <rankwise/train/sharded_data_parallel.hpp>
#include <span>
#include <vector>

#include "dataset.hpp"

namespace mlp {

using rankwise::train::Parameters;
using Use = rankwise::train::ShardedDataParallel::Use;

struct Lender {
  std::function<void(std::size_t layer, const Use&)> values;
  std::function<void(std::size_t layer, const Use&)> values_and_gradients;
};

std::vector<rankwise::train::Unit> layers();
/// To be called for each layer in turn.
rankwise::train::ShardedDataParallel::Initialize initializer(std::uint64_t seed);

/// Sets the gradients to their sums over these images, and returns the sum of the losses.
double backward(const Lender& lend, const Images& images, std::span<const std::int64_t> indices);

/// `parameters` are all layers' in order.
double accuracy(const Parameters& parameters, const Images& images);

}  // namespace mlp
