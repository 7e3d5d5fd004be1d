// One rank's part of the model: its modules, their weights, and its place in the pipeline.

#pragma once

#include <map>

#include "weights.hpp"

namespace gpt {

class Model {
 public:
  /// Collective: throws if the layout does not suit the sizes or the settings.
  Model(const Sizes& sizes, const Layout& layout, const Settings& settings);

  /// Its parameters and its state include the experts'.
  rankwise::train::Replicas& replicas() { return dense_.replicas(); }

  /// Runs the forward and backward passes of a step, and returns its number of tokens.
  std::int64_t compute_gradients(const std::function<Batch(int micro_batch)>& batch_of);
  /// Returns the logits of a batch without targets. One rank must hold the whole model.
  Tensor logits(const Batch& batch);
  /// Returns all weights on the world's rank 0, whole and in float32. It is a collective.
  std::map<std::string, Tensor> gather_weights(const rankwise::ProcessGroup& world);

 private:
  using Chunk = std::vector<Module>;

  Weights& weights_of(const Module& module);
  /// Returns the chunk's output, and appends its modules' backward passes to `passes`.
  Tensor forward(const Chunk& chunk, const Batch& batch, const Tensor& x,
                 std::vector<Backward>& passes);
  Tensor backward(const Chunk& chunk, const Tensor& dy, std::vector<Backward> passes);

  Sizes sizes_;
  Layout layout_;
  Settings settings_;
  std::vector<Chunk> chunks_;
  Weights dense_;
  std::optional<Weights> experts_;
  rankwise::train::Pipeline pipeline_;
};

}  // namespace gpt
