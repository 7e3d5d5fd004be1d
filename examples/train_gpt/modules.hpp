// GPT-2 as a list of modules, each with its weights, its forward pass and its backward pass. They
// make the calls of tensor, context and expert parallelism. Weights have Hugging Face's names.

#pragma once

#include <functional>
#include <optional>
#include <rankwise/train.hpp>
#include <string>
#include <vector>

#include "layout.hpp"
#include "sizes.hpp"

namespace gpt {

using rankwise::Tensor;
using rankwise::train::Parameters;

struct Weight {
  std::string name;
  rankwise::Shape whole;
  /// The dimension that tensor parallelism splits, if any, in runs of `granule`.
  std::optional<std::size_t> dimension;
  std::int64_t granule = 1;
  rankwise::Shape stored_shape;
};

/// This rank's tokens of one micro-batch. The first three tensors have an Int32 for each.
struct Batch {
  Tensor ids;
  Tensor positions;
  /// The ids that follow. Without them, the last module returns the logits.
  std::optional<Tensor> targets;
  /// The number of this rank's tokens in each sequence.
  std::int64_t length = 0;
  /// A Float64 to which the last module adds the tokens' losses.
  Tensor loss;
};

/// What one module hands to the next, or its gradient.
struct Hidden {
  Tensor x;
  // These are set between a router and its experts.
  Tensor rows;
  Tensor gates;
  rankwise::train::Routing routing;
};

/// A module's backward pass, which holds the activations that it needs. It fills the parameters'
/// gradients, and returns the gradient of the module's input.
using Backward = std::function<Hidden(const Parameters&, const Hidden& gradient)>;

struct Output {
  Hidden hidden;
  Backward backward;
};

struct Module {
  enum class Kind { Dense, Tied, Experts };

  std::string name;
  std::vector<Weight> weights;
  std::function<Output(const Parameters&, const Batch&, const Hidden&)> forward;
  Kind kind = Kind::Dense;
};

/// Returns the modules of one piece, when the model is cut into `pieces` of consecutive layers.
std::vector<Module> modules_of(const Sizes& sizes, const Layout& layout, int piece, int pieces);

}  // namespace gpt
