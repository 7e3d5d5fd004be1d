#pragma once

#include <cstddef>

#include "rankwise/tensor.hpp"

namespace rankwise::train {

/// Calls `function` with the elements at each index of tensors that are all float32 or all float64.
template <class Function, class... More>
void for_each_element(Function function, const Tensor& first, const More&... more) {
  const auto loop = [&](auto head, auto... tail) {
    for (std::size_t i = 0; i < head.size(); ++i) function(head[i], tail[i]...);
  };
  if (first.dtype() == DType::Float64) {
    loop(first.values<double>(), more.template values<double>()...);
  } else {
    loop(first.values<float>(), more.template values<float>()...);
  }
}

}  // namespace rankwise::train
