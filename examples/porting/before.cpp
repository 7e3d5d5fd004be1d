// A trainer for one process, with which docs/porting.md begins.

#include <numeric>

#include "model.hpp"

int main() {
  Model model;
  std::vector<std::int64_t> batch(Model::kSamples);
  std::iota(batch.begin(), batch.end(), 0);

  for (int step = 0; step < 100; ++step) {
    std::ranges::fill(model.gradients, 0);
    model.backward(batch);
    for (std::size_t i = 0; i < model.weights.size(); ++i)
      model.weights[i] -= 10 * model.gradients[i] / Model::kSamples;
  }
  model.report();
}
