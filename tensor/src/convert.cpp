// Tensor::to(DType).

#include <bit>
#include <cmath>
#include <limits>

#include "element.hpp"
#include "float_mode.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "visit.hpp"

namespace rankwise {
namespace {

/// Rounds toward zero, and sets the last bit if anything was lost. Rounding that float again, to
/// 16 bits, gives what one rounding of `exact` would.
float round_to_odd(long double exact) {
  const auto nearest = static_cast<float>(exact);
  if (nearest == exact || std::isnan(nearest)) return nearest;
  const auto bits = std::bit_cast<std::uint32_t>(nearest);
  return std::bit_cast<float>((std::abs(nearest) > std::abs(exact) ? bits - 1 : bits) | 1U);
}

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, detail::BoolByte>) {
    return {static_cast<std::uint8_t>(value != 0)};
  } else if constexpr (detail::kIsHalf<To> && !std::is_same_v<From, float>) {
    return To(round_to_odd(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    return static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

// Not inlined, so that no conversion moves out from under the caller's floating-point mode.
template <class To, class From>
[[gnu::noinline]] void convert_all(const From* in, To* out, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) out[i] = convert<To>(detail::widen(in[i]));
}

}  // namespace

Tensor Tensor::to(DType dtype) const {
  if (dtype == dtype_) return *this;
  Tensor result = zeros(shape_, dtype, device_).named(name_);
  if (device_ == Device::meta()) return result;

  const detail::DefaultFloatMode mode;
  detail::visit(dtype_, [&]<class From>(std::type_identity<From>) {
    detail::visit(dtype, [&]<class To>(std::type_identity<To>) {
      convert_all(static_cast<const From*>(data_), static_cast<To*>(result.data_), numel_);
    });
  });
  return result;
}

}  // namespace rankwise
