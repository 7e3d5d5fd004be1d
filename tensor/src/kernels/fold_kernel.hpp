// Declares the CPU's fold kernels. A kernel folds a small, fixed number of arrays in one pass over
// memory, and fold.cpp builds the tree for any other number from such passes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "rankwise/detail/fold.hpp"

namespace rankwise::detail {

/// Folds arrays of `count` elements into `out`, which may be one of them. The divisor is 1, except
/// in the last pass of Avg.
using FoldKernel = void (*)(const void* const* inputs, void* out, std::size_t count,
                            std::int64_t divisor);

constexpr std::size_t kMaxKernelInputs = 8;

/// Holds a kernel for each number of inputs, or null. There always are kernels for one and two.
using FoldKernels = std::array<FoldKernel, kMaxKernelInputs + 1>;

/// Returns the kernels for dtypes and an op that fold_unchecked() accepts.
const FoldKernels& fold_kernels(DType in, DType out, ReduceOp op, InstructionSet set);

}  // namespace rankwise::detail
