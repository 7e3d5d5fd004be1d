#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rankwise/tensor.hpp"

namespace rankwise::train {

/// Where a rank's tensor lies in a larger one. Tensor parallelism cuts a block from the whole, and
/// sharding a run from the block's elements.
struct Part {
  Shape whole;             ///< Of the larger tensor.
  Shape corner;            ///< The index in the whole of the block's first element.
  Shape block;             ///< Its extents, in as many dimensions.
  std::int64_t first = 0;  ///< The tensor holds the block's elements from this one on, row by row.

  bool operator==(const Part&) const = default;
};

/// Views of a model's memory. A name means the same parameter on all ranks of a world.
struct Parameter {
  std::string name;
  Tensor value;
  /// Of the value's shape and dtype. Left empty, the parameter is frozen.
  Tensor gradient;
  /// Left empty, the value is the whole parameter.
  std::optional<Part> part;
  /// False after a step in which no sample used it, and then optimizers pass over it. Copies share
  /// it, as they do the tensors.
  std::shared_ptr<bool> used = std::make_shared<bool>(true);
};

/// In the order in which the forward pass uses them.
using Parameters = std::vector<Parameter>;

}  // namespace rankwise::train
