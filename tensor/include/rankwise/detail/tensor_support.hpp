// Tensor functions that Rankwise's other layers need, but that are not part of the public API. Any
// layer may call them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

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

}  // namespace rankwise::detail
