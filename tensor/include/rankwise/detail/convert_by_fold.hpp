// Converts between float32 and a 16-bit float on the host, with the fold kernels, which use the
// processor's vector instructions. The host's loops of any layer may use it.
#pragma once

#include <cstdint>

#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {

/// Gives the bits of convert(), except that widening may change those of a NaN. The arrays must not
/// overlap.
inline void convert_by_fold(const void* in, DType from, void* out, DType to, std::int64_t count) {
  fold_arrays({&in, 1}, from, flat_view(out, count, to, Device::cpu()), ReduceOp::Sum, 1);
}

}  // namespace rankwise::detail
