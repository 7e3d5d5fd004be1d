// This header lists the element types of tensors and the ops of reductions, and says which ops each
// type has. Its functions keep no state, so any thread may call them.

#pragma once

#include <array>
#include <cstddef>
#include <iosfwd>
#include <string>
#include <string_view>
#include <type_traits>

#include "rankwise/float8.hpp"
#include "rankwise/half.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): CUDA chose these names.
struct __half;         // Defined in <cuda_fp16.h>.
struct __nv_bfloat16;  // Defined in <cuda_bf16.h>.
struct __nv_fp8_e4m3;  // Defined in <cuda_fp8.h>.
struct __nv_fp8_e5m2;  // Defined in <cuda_fp8.h>.
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace rankwise {

/// The type of a tensor's elements. half.hpp and float8.hpp define the C++ types for the floats
/// of 16 and 8 bits.
enum class DType {
  Bool,
  Int8,
  UInt8,
  Int16,
  Int32,
  UInt32,
  Int64,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Float8E4M3,
  Float8E5M2
};

/// How a reduction combines the members' elements. And and Or are logical, and the ops that begin
/// with Bit are bitwise. supports() says which dtypes each op takes.
enum class ReduceOp { Sum, Avg, Product, Max, Min, And, Or, BitAnd, BitOr, BitXor };

namespace detail {
constexpr std::size_t kDTypeCount = static_cast<std::size_t>(DType::Float8E5M2) + 1;
[[noreturn]] void throw_invalid_dtype(DType dtype);
}  // namespace detail

/// Returns the size of one element, in bytes.
inline std::size_t size_of(DType dtype) {
  static constexpr std::array<std::uint8_t, detail::kDTypeCount> kSizes{1, 1, 1, 2, 4, 4, 8,
                                                                        8, 2, 2, 4, 8, 1, 1};
  if (static_cast<std::size_t>(dtype) >= kSizes.size()) detail::throw_invalid_dtype(dtype);
  return kSizes[static_cast<std::size_t>(dtype)];
}

/// Returns whether `op` is defined on `dtype`. Any other pair is a UsageError on every backend.
///
/// - No op takes the 8-bit floats, which the rest of this list leaves out.
/// - Sum and Product take integers and floats.
/// - Avg takes floats.
/// - Max and Min take every dtype.
/// - And and Or take Bool.
/// - BitAnd, BitOr and BitXor take Bool and integers.
bool supports(ReduceOp op, DType dtype);

/// Returns the enumerator's name in lower case, such as "bfloat16" or "bitxor". The 8-bit floats
/// have PyTorch's names, "float8_e4m3fn" and "float8_e5m2".
std::string to_string(DType dtype);
std::string to_string(ReduceOp op);
/// Returns the enumerator for a name that to_string() gives. Any other name throws a UsageError.
DType parse_dtype(std::string_view name);
ReduceOp parse_reduce_op(std::string_view name);
/// Writes the name that to_string() gives.
std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, ReduceOp op);

/// Returns the dtype whose elements have the type T. An integer type is mapped by its size and its
/// signedness. CUDA's __half, __nv_bfloat16, __nv_fp8_e4m3 and __nv_fp8_e5m2 count as Rankwise's
/// types of the same formats. A type that has no dtype, such as std::uint16_t, does not compile.
template <class T>
constexpr DType dtype_of() {
  using U = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<U, bool>) {
    return DType::Bool;
  } else if constexpr (std::is_same_v<U, Float16> || std::is_same_v<U, __half>) {
    return DType::Float16;
  } else if constexpr (std::is_same_v<U, BFloat16> || std::is_same_v<U, __nv_bfloat16>) {
    return DType::BFloat16;
  } else if constexpr (std::is_same_v<U, Float8E4M3> || std::is_same_v<U, __nv_fp8_e4m3>) {
    return DType::Float8E4M3;
  } else if constexpr (std::is_same_v<U, Float8E5M2> || std::is_same_v<U, __nv_fp8_e5m2>) {
    return DType::Float8E5M2;
  } else if constexpr (std::is_same_v<U, float>) {
    return DType::Float32;
  } else if constexpr (std::is_same_v<U, double>) {
    return DType::Float64;
  } else {
    static_assert(
        std::is_integral_v<U> && sizeof(U) <= 8 && (sizeof(U) != 2 || std::is_signed_v<U>),
        "no dtype has this element type");
    switch (sizeof(U)) {
      case 1:
        return std::is_signed_v<U> ? DType::Int8 : DType::UInt8;
      case 2:
        return DType::Int16;
      case 4:
        return std::is_signed_v<U> ? DType::Int32 : DType::UInt32;
      default:
        return std::is_signed_v<U> ? DType::Int64 : DType::UInt64;
    }
  }
}

}  // namespace rankwise
