// Views, moves and reads the single numbers on which a step's decisions rest, such as its count of
// samples. Any code in train/ may use it.
#pragma once

#include "rankwise/detail/driver.hpp"

namespace rankwise::train {

/// Returns a scalar view of one element of a 1-D tensor.
inline Tensor scalar_at(const Tensor& numbers, std::size_t index) {
  const auto row = static_cast<std::int64_t>(index);
  return numbers.slice(row, row + 1).reshape({});
}

/// Returns the element of a scalar. On a GPU, it waits for the current stream. A GPU without values
/// would give 0, which mostly means that work is skipped, so the result is then `assumed`.
template <class T>
T read_back(const Tensor& scalar, T assumed, const CallSite& site) {
  const T value = scalar.to_vector<T>(site).front();
  return detail::has_values(scalar.device()) ? value : assumed;
}

/// Returns the scalar on `device`. If only that device has values, the value is `assumed`.
template <class T>
Tensor scalar_on(const Device& device, const Tensor& scalar, T assumed, const CallSite& site) {
  if (detail::has_values(scalar.device()) || !detail::has_values(device))
    return scalar.to(device, site);
  return Tensor::full(scalar.shape(), read_back(scalar, assumed, site)).to(device, site);
}

}  // namespace rankwise::train
