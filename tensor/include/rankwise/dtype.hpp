#pragma once

#include <cstddef>
#include <iosfwd>
#include <string>
#include <string_view>
#include <type_traits>

#include "rankwise/half.hpp"

namespace rankwise {

/// The type of a tensor's elements. Float16 and BFloat16 are those of half.hpp.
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
  Float64
};

/// How a reduction joins the members' elements. And and Or are for Bool: see supports().
enum class ReduceOp { Sum, Avg, Product, Max, Min, And, Or, BitAnd, BitOr, BitXor };

/// The bytes of one element.
std::size_t size_of(DType dtype);

/// Whether `op` is defined on `dtype`. Every backend refuses the other pairs.
bool supports(ReduceOp op, DType dtype);

/// Names are the enumerators' in lower case: "bfloat16", "bitxor". Parsing throws a UsageError.
std::string to_string(DType dtype);
std::string to_string(ReduceOp op);
DType parse_dtype(std::string_view name);
ReduceOp parse_reduce_op(std::string_view name);
std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, ReduceOp op);

/// The dtype whose elements are `T`. Integers go by their size and sign.
template <class T>
constexpr DType dtype_of() {
  using U = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<U, bool>) {
    return DType::Bool;
  } else if constexpr (std::is_same_v<U, Float16>) {
    return DType::Float16;
  } else if constexpr (std::is_same_v<U, BFloat16>) {
    return DType::BFloat16;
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
