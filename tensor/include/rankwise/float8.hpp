// This header defines the two 8-bit floating-point element types, for host code and CUDA kernels
// alike. They are the formats E4M3 and E5M2 of the Open Compute Project. Both convert from a float
// by rounding to nearest even, and turn every NaN into the positive one. The rounding uses integer
// arithmetic, so the thread's floating-point mode does not affect it.

#pragma once

#include <cstdint>

#include "rankwise/half.hpp"

namespace rankwise {
namespace detail {

/// Converts between floats and the bits of an 8-bit format with this many bits of fraction.
template <std::uint32_t kFraction>
struct Float8Format {
  static constexpr std::uint32_t kBias = (1U << (6 - kFraction)) - 1;
  static constexpr std::uint32_t kDropped = 23 - kFraction;
  static constexpr std::uint32_t kRebias = (127 - kBias) << 23;

  /// Rounds `value`. A magnitude that is too large gets the bits `overflow`.
  RANKWISE_ELEMENT static std::uint8_t encode(float value, std::uint32_t overflow) {
    return static_cast<std::uint8_t>(round_to_format<8, kFraction>(value, overflow, /*nan=*/0x7f));
  }

  /// Returns the value of `bits`. Magnitudes up to `largest` are finite, `infinity` is the
  /// magnitude of an infinity, or 0 if there is none, and all others are NaN.
  RANKWISE_ELEMENT static float decode(std::uint32_t bits, std::uint32_t largest,
                                       std::uint32_t infinity) {
    const std::uint32_t magnitude = bits & 0x7fU;
    const auto smallest = bit_cast<float>((128 - kBias - kFraction) << 23);
    const auto subnormal = bit_cast<std::uint32_t>(
        static_cast<float>(static_cast<std::int32_t>(magnitude)) * smallest);
    const std::uint32_t finite =
        magnitude < (1U << kFraction) ? subnormal : (magnitude << kDropped) + kRebias;
    const std::uint32_t special = magnitude == infinity ? 0x7f800000U : 0x7fc00000U;
    return bit_cast<float>((bits & 0x80U) << 24 | (magnitude <= largest ? finite : special));
  }
};

}  // namespace detail

/// A number with 4 bits of exponent and 3 of fraction, like PyTorch's float8_e4m3fn. It is the
/// element type of DType::Float8E4M3. Its largest value is 448, and it has no infinities.
struct Float8E4M3 {
  std::uint8_t bits;  ///< The number as it is stored in memory.

  Float8E4M3() = default;

  /// Rounds `value` to the nearest Float8E4M3. A magnitude that is too large or infinite becomes
  /// 448.
  RANKWISE_ELEMENT explicit Float8E4M3(float value)
      : bits(detail::Float8Format<3>::encode(value, /*overflow=*/0x7e)) {}

  /// Converts to a float, which is always exact.
  RANKWISE_ELEMENT operator float() const {
    return detail::Float8Format<3>::decode(bits, /*largest=*/0x7e, /*infinity=*/0);
  }
};

/// A number with 5 bits of exponent and 2 of fraction, like PyTorch's float8_e5m2. It is the
/// element type of DType::Float8E5M2. Its largest finite value is 57,344.
struct Float8E5M2 {
  std::uint8_t bits;  ///< The number as it is stored in memory.

  Float8E5M2() = default;

  /// Rounds `value` to the nearest Float8E5M2. A value that is too large becomes an infinity.
  RANKWISE_ELEMENT explicit Float8E5M2(float value)
      : bits(detail::Float8Format<2>::encode(value, /*overflow=*/0x7c)) {}

  /// Converts to a float, which is always exact.
  RANKWISE_ELEMENT operator float() const {
    return detail::Float8Format<2>::decode(bits, /*largest=*/0x7b, /*infinity=*/0x7c);
  }
};

}  // namespace rankwise
