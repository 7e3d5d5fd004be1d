// A small model for the tests of elastic training. Its weights after a step depend on every part of
// its State, and not on the layout. One of its steps overflows, and lowers the loss scale.
#pragma once

#include <memory>
#include <vector>

#include "rankwise/train.hpp"
#include "testing.hpp"

namespace rankwise::test {

struct ElasticLayout {
  int zero = 0;  ///< The ZeRO stage, or 0 for DataParallel.
  int shard_size = 0;
  DType dtype = DType::Float32;  ///< A 16-bit dtype gets master weights.
};

class ElasticModel {
 public:
  ElasticModel(const ProcessGroup& group, const ElasticLayout& layout);

  train::State state();
  /// Does all of a step that comes before its commit.
  void compute_gradients();
  void update();
  /// Collective: returns all weights, and the loss scale.
  std::vector<double> result();

 private:
  std::unique_ptr<train::Replicas> replicate(const ProcessGroup& group);
  void use_unit(std::size_t unit, bool backward, const train::ShardedDataParallel::Use& use);

  ElasticLayout layout_;
  std::vector<train::Parameters> units_;
  std::unique_ptr<train::Replicas> replicas_;
  train::AdamW optimizer_;
  train::GradientGuard guard_;
  train::Sampler sampler_{{.samples = 20, .batch_size = 8}};
  Random noise_{7};
  bool admitted_ = false;
};

/// Returns the result of one rank that nothing disturbs.
std::vector<double> undisturbed_result(int steps, DType dtype = DType::Float32);

}  // namespace rankwise::test
