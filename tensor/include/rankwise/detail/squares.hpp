#pragma once

// A sum of squares whose bits do not depend on the order of its terms. Each square is scaled by the
// largest of all, cut to 96 bits after the point, and added as an integer.

#include <array>
#include <cstdint>
#include <span>

#include "rankwise/tensor.hpp"

namespace rankwise::detail {

/// The bits of the largest |element| as a double, in which a NaN is above infinity. The tensors
/// hold floats, and are read after the current streams' work.
std::uint64_t largest_magnitude(std::span<const Tensor> tensors);

/// Sums from many tensors and ranks add up element by element.
using Squares = std::array<std::uint64_t, 8>;

/// `largest` is finite, no smaller than any |element|, and the same for all parts of one sum. The
/// tensors have under 2^40 elements.
Squares sum_squares(std::span<const Tensor> tensors, double largest);
double root_of(const Squares& squares, double largest);

}  // namespace rankwise::detail
