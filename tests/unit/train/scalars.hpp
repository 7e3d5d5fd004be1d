// Parameters whose elements are all equal, for tests that work out a gradient by hand.
#pragma once

#include <rankwise/train.hpp>

#include "testing.hpp"

namespace rankwise::test {

inline train::Parameter ones_named(const std::string& name, std::int64_t elements = 1,
                                   const Device& device = Device::cpu()) {
  return {name, Tensor::full({elements}, 1.0F).to(device),
          Tensor::zeros({elements}, DType::Float32, device)};
}

/// Returns the value that all elements of a tensor of floats have.
inline double common_value(const Tensor& tensor) {
  const std::vector values = tensor.to(Device::cpu()).to(DType::Float64).to_vector<double>();
  CHECK(std::ranges::min(values) == std::ranges::max(values));
  return values.at(0);
}

inline void increase(const Tensor& tensor, double by) {
  tensor.copy_from(Tensor::full(tensor.shape(), common_value(tensor) + by).to(tensor.dtype()));
}

/// Returns a stage that passes one float, and has one sample in each micro-batch.
inline train::Stage empty_stage() {
  const auto shape = [](int) { return Shape{1}; };
  return {.input_shape = shape,
          .output_shape = shape,
          .forward = [](const train::MicroBatch&) {},
          .loss = [](const train::MicroBatch&) { return 1; },
          .backward = [](const train::MicroBatch&) {}};
}

/// Makes an alltoall, and checks that it has met the same one on all members.
inline void exchange_tokens(const ProcessGroup& group, int tag) {
  const Tensor tokens = Tensor::full({group.size()}, static_cast<float>(tag));
  group.alltoall(tokens, tokens, at(30));
  CHECK(common_value(tokens) == tag);
}

inline ProcessGroup group_of_one(const ProcessGroup& world) { return *world.split(world.rank()); }

inline constexpr std::array kZeroStages{train::Sharding::Optimizer, train::Sharding::Gradients,
                                        train::Sharding::Weights};

}  // namespace rankwise::test
