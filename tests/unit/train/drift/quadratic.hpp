// The model on which the tests of drift train, and the strict worlds in which they run it.
#pragma once

#include <cmath>
#include <rankwise/kernel.hpp>

#include "train/scalars.hpp"

namespace rankwise::test {

/// Six weights that start equal on all ranks, and are pulled towards a target.
struct Quadratic {
  train::Parameter w;

  explicit Quadratic(const ProcessGroup& world, const std::string& name = "w")
      : w(ones_named(name, 6, world.device())) {}

  /// Writes the gradient for the batch with this number.
  int backward(int batch) const {
    const auto* values = static_cast<const float*>(w.value.data());
    auto* gradient = static_cast<float*>(w.gradient.data());
    for_each(Stream::current(w.value.device()), {"backward", {w.value}, {w.gradient}}, 6,
             [=](std::int64_t i) {
               gradient[i] = values[i] + std::sin(static_cast<float>(7 * i + batch)) / 2;
             });
    return 1;
  }

  void reduce(train::DataParallel& replicas, int step) const {
    replicas.compute_gradients([&](int micro_batch) { return backward(10 * step + micro_batch); });
  }
};

/// Sets each element x of a tensor of floats to `factor * x + term`.
inline void rewrite(const Tensor& tensor, float factor, float term = 0) {
  std::vector values = tensor.to_vector<float>();
  for (float& value : values) value = factor * value + term;
  tensor.copy_from(Tensor::from(values));
}

inline Config strict_world(int size, const std::string& backend = "sim") {
  Config config = world_of(backend, size);
  config.sim.strict = true;
  return config;
}

inline void check_passes(int size, const RankMain& program) {
  for (const char* backend : {"sim", "sim-virtual"})
    CHECK_NOTHROW(simulate(strict_world(size, backend), program));
}

}  // namespace rankwise::test
