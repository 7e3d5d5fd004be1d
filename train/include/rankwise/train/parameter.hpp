#pragma once

#include <string>
#include <vector>

#include "rankwise/tensor.hpp"

namespace rankwise::train {

/// Views of a model's own memory. Names are unique within a model.
struct Parameter {
  std::string name;
  Tensor value;
  /// Of the value's shape and dtype. Left empty, the parameter is frozen.
  Tensor gradient;
};

/// In the order in which the forward pass uses them.
using Parameters = std::vector<Parameter>;

}  // namespace rankwise::train
