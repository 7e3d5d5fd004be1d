// The forms of fold() that check no arguments, and that can keep partial results. A fold is the
// element-wise reduction of several tensors into one. Any layer may call these functions.
#pragma once

#include <cstdint>
#include <span>

#include "rankwise/tensor.hpp"

namespace rankwise::detail {

/// Avx2 includes F16C and FMA. Avx512 includes Avx2, and the extensions F, BW, DQ and VL.
enum class InstructionSet { Baseline, Avx2, Avx512 };

/// Returns the instruction sets that this processor supports, with the widest last.
std::span<const InstructionSet> instruction_sets();

/// Works like fold(), but does not check its arguments. The inputs may be partial results, so Avg
/// divides by `terms` and not by the number of inputs. Only the number of elements matters, and not
/// the shapes. On the host it allocates nothing.
///
/// On the host, either the inputs or `out` may be Float32 while the other is a 16-bit float, and
/// then they must not overlap. A Float32 `out` is a partial result, which is not rounded to 16
/// bits. Folding the subtrees of fold() in this way, with `terms` of 1 in all but the last call,
/// gives the bits of fold().
void fold_unchecked(std::span<const Tensor> inputs, const Tensor& out, ReduceOp op,
                    std::int64_t terms, InstructionSet set = instruction_sets().back(),
                    const CallSite& site = std::source_location::current());

/// The addresses of arrays of one length and dtype.
using Arrays = std::span<const void* const>;

/// Does the same for inputs of `dtype` that have as many elements as `out`, on its device, which
/// is not a virtual GPU.
void fold_arrays(Arrays inputs, DType dtype, const Tensor& out, ReduceOp op, std::int64_t terms,
                 InstructionSet set = instruction_sets().back());

/// Loads the fold kernel in advance, so that the first fold on `gpu` need not wait
/// for a DriverLock.
void load_fold_kernel(const Device& gpu);

/// Converts between float32 and a 16-bit float on the host, with the fold kernels' vector
/// instructions. It gives the bits of convert(), except that widening may change those of a NaN.
/// The arrays must not overlap.
inline void convert_by_fold(const void* in, DType from, void* out, DType to, std::int64_t count) {
  fold_arrays({&in, 1}, from, flat_view(out, count, to, Device::cpu()), ReduceOp::Sum, 1);
}

}  // namespace rankwise::detail
