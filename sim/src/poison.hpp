#pragma once

#include <cstdint>

#include "rankwise/tensor.hpp"

namespace rankwise::sim {

/// Fills memory that must not be read yet, so that no early read can pass by luck. `flavor` picks
/// the bits.
void poison(const Tensor& tensor, std::uint64_t flavor);

}  // namespace rankwise::sim
