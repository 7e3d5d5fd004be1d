// Parameter, by which a model describes its weights and gradients to the training library, and
// Part, which places a rank's tensor within a larger one. This header is public, and both are
// plain data.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rankwise/tensor.hpp"

namespace rankwise::train {

/// Describes where a rank's tensor lies within a larger, whole tensor. Tensor parallelism cuts a
/// rectangular block from the whole. Sharding then cuts a range from the elements of that block, in
/// row-major order. The rank's tensor holds that range, and so determines its length. Elements of
/// the tensor that lie past the end of the block, or rows past the end of the whole, are padding,
/// which checkpoints and the gradient guard ignore.
struct Part {
  /// The shape of the whole tensor.
  Shape whole;
  /// The index in the whole tensor of the block's first element. If it is empty, the block begins
  /// at the start of the whole.
  Shape corner;
  /// The shape of the block, with as many dimensions as `whole`. If it is empty, the block is the
  /// whole, or has the tensor's shape if a corner is given.
  Shape block;
  /// The row-major index in the block at which the range begins.
  std::int64_t first = 0;
  /// The shape that safetensors files give the whole tensor, if that is not `whole`. It has as many
  /// elements, in the same order. For example, some heads of a fused [d, 3d] weight of queries,
  /// keys and values form a block only if the whole is taken as [d, 3, d].
  Shape stored_shape;

  bool operator==(const Part&) const = default;
};

/// One parameter of a model. Its tensors are usually views of the model's own memory.
struct Parameter {
  /// Identifies the parameter in the whole world: ranks that use the same name hold replicas or
  /// parts of the same parameter.
  std::string name;
  /// The weights that this rank holds. With a `working_value`, these are the master weights.
  Tensor value;
  /// The gradient, with the value's shape and device. It has the dtype of `value` or of
  /// `working_value`. If it is left empty, the parameter is frozen.
  Tensor gradient;
  /// Where the value lies in the whole parameter. If it is empty, the value is the whole parameter.
  std::optional<Part> part;
  /// compute_gradients() sets this flag to false if no sample of the step used the parameter, and
  /// optimizers then skip it. They also skip any other Parameter with the same gradient memory.
  /// On a GPU, queue_gradients() leaves it true, and tells Sgd and AdamW by a count on the GPU.
  /// Copies of a Parameter share the flag, as they share the tensors.
  std::shared_ptr<bool> used = std::make_shared<bool>(true);
  /// The 16-bit weights with which the model computes, if `value` is their float32 master copy.
  /// They have the value's shape and device. An optimizer's step and a checkpoint's load write the
  /// rounded value to them.
  Tensor working_value;
};

/// A model's parameters, in the order in which the forward pass uses them. Tied weights are
/// listed once on each rank.
using Parameters = std::vector<Parameter>;

}  // namespace rankwise::train
