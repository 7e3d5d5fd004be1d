// Dispatches from a run-time DType to its C++ element type. It is private to tensor/, where both
// CPU code and GPU kernels use it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "rankwise/dtype.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::detail {

/// The element type of Bool in kernels. Borrowed memory may hold any byte value, whereas a C++
/// bool must be 0 or 1.
struct BoolByte {
  std::uint8_t byte;
};

/// Calls `visitor(std::type_identity<T>{})` with the element type of a dtype that has reductions.
template <class Visitor>
RANKWISE_ELEMENT decltype(auto) visit_reducible(DType dtype, Visitor&& visitor) {
  switch (dtype) {
    case DType::Bool:
      return visitor(std::type_identity<BoolByte>{});
    case DType::Int8:
      return visitor(std::type_identity<std::int8_t>{});
    case DType::UInt8:
      return visitor(std::type_identity<std::uint8_t>{});
    case DType::Int16:
      return visitor(std::type_identity<std::int16_t>{});
    case DType::Int32:
      return visitor(std::type_identity<std::int32_t>{});
    case DType::UInt32:
      return visitor(std::type_identity<std::uint32_t>{});
    case DType::Int64:
      return visitor(std::type_identity<std::int64_t>{});
    case DType::UInt64:
      return visitor(std::type_identity<std::uint64_t>{});
    case DType::Float16:
      return visitor(std::type_identity<Float16>{});
    case DType::BFloat16:
      return visitor(std::type_identity<BFloat16>{});
    case DType::Float32:
      return visitor(std::type_identity<float>{});
    case DType::Float64:
      return visitor(std::type_identity<double>{});
    case DType::Float8E4M3:
    case DType::Float8E5M2:
      break;
  }
#ifdef __CUDA_ARCH__
  __builtin_unreachable();
#else
  throw_invalid_dtype(dtype);
#endif
}

/// Does the same for any dtype.
template <class Visitor>
RANKWISE_ELEMENT decltype(auto) visit(DType dtype, Visitor&& visitor) {
  if (dtype == DType::Float8E4M3) return visitor(std::type_identity<Float8E4M3>{});
  if (dtype == DType::Float8E5M2) return visitor(std::type_identity<Float8E5M2>{});
  return visit_reducible(dtype, visitor);
}

/// Does the same for a dtype for which is_float() holds.
template <class Visitor>
RANKWISE_ELEMENT void visit_float(DType dtype, Visitor&& visitor) {
  if (dtype == DType::Float16) return visitor(std::type_identity<Float16>{});
  if (dtype == DType::BFloat16) return visitor(std::type_identity<BFloat16>{});
  if (dtype == DType::Float32) return visitor(std::type_identity<float>{});
  visitor(std::type_identity<double>{});
}

}  // namespace rankwise::detail
