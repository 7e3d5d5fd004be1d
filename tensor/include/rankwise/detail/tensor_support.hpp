// Tensor functions that Rankwise's other layers need, but that are not part of the public API. Any
// layer may call them. A fold is the element-wise reduction of several tensors into one.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/detail/driver.hpp"
#include "rankwise/tensor.hpp"

namespace rankwise::detail {

/// Returns whether `dtype` is a float on which Rankwise computes, and so has at least 16 bits.
bool is_float(DType dtype);
/// Returns whether it is an 8-bit float, which Rankwise only moves and converts.
constexpr bool is_float8(DType dtype) {
  return dtype == DType::Float8E4M3 || dtype == DType::Float8E5M2;
}

/// Returns the dtype that holds partial results of `dtype`, which is Float32 for the 16-bit floats.
DType accumulator_of(DType dtype);

/// Returns the error message for a pair that supports() refuses. It lists the ops that the
/// dtype does support.
std::string why_unsupported(ReduceOp op, DType dtype);

bool overlap(const Tensor& a, const Tensor& b);
/// Returns whether both tensors cover exactly the same bytes, and at least one.
bool same_memory(const Tensor& a, const Tensor& b);

/// Returns a 1-D view of all elements.
Tensor flat(const Tensor& tensor);

/// Describes a tensor as to_string() does, but without its device.
std::string tensor_text(const Tensor& tensor);

/// Returns a tensor on Device::meta() with the shape, dtype and name of `like`.
inline Tensor meta_like(const Tensor& like) { return placed_at(like, nullptr, Device::meta()); }

/// Returns a tensor of a virtual GPU as the simulator's scheduler handles it: as the same memory on
/// the host, or on Device::meta() if it has no values. The result owns nothing, and its use is
/// neither checked nor timed. Any other tensor is returned unchanged.
inline Tensor simulator_view(const Tensor& tensor) {
  if (!is_virtual(tensor.device())) return tensor;
  return has_values(tensor.device()) ? placed_at(tensor, tensor.data(), Device::cpu())
                                     : meta_like(tensor);
}

/// Copies a GPU tensor to the host, after the work on the current stream. Returns any other
/// tensor unchanged.
Tensor on_host(const Tensor& tensor, const CallSite& site = std::source_location::current());

/// Returns a new tensor of zeros with the shape, dtype and device of `like`, but without its name.
inline Tensor zeros_like(const Tensor& like,
                         const CallSite& site = std::source_location::current()) {
  return Tensor::zeros(like.shape(), like.dtype(), like.device(), site);
}

/// Returns a new tensor for a caller that will write every element. On a GPU, it queues no work and
/// waits for none.
Tensor uninitialized(const Shape& shape, DType dtype, const Device& device,
                     const CallSite& site = std::source_location::current());

/// Sets all bytes to zero.
void clear(const Tensor& tensor, const CallSite& site = std::source_location::current());

/// Returns a hash of the tensor's bytes, or 0 if it has no elements or no values. This function and
/// the next two read a GPU tensor through on_host().
std::uint64_t fingerprint(const Tensor& tensor,
                          const CallSite& site = std::source_location::current());
/// Returns the flat index of the first NaN or infinity, or nothing if there is none.
std::optional<std::int64_t> first_non_finite(
    const Tensor& tensor, const CallSite& site = std::source_location::current());
/// Prints one element, with enough digits to distinguish it from every other value.
std::string element_text(const Tensor& tensor, std::int64_t index);

/// Checks a tensor that fold() or a kernel is about to read or write against the calls in flight.
using AccessCheck = void (*)(const Tensor& tensor, bool written, std::string_view what,
                             const CallSite& site);
/// It is null until core starts the first simulated rank.
inline std::atomic<AccessCheck> access_check = nullptr;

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

}  // namespace rankwise::detail
