// This header defines the two 16-bit floating-point element types, for host code and CUDA kernels
// alike. Both convert from a float by rounding to nearest even, and turn every NaN into the
// positive quiet NaN. The rounding uses integer arithmetic, so the thread's floating-point mode
// does not affect it.

#pragma once

#include <cstdint>
#include <cstring>

// This macro is no part of the interface. It marks a function on single elements, whose one
// definition is inlined into both the CPU's vector loops and CUDA kernels.
#ifdef __CUDACC__
#define RANKWISE_ELEMENT __host__ __device__ __forceinline__
#else
#define RANKWISE_ELEMENT [[gnu::always_inline]] inline
#endif

namespace rankwise {
namespace detail {

/// Does what std::bit_cast does. A CUDA kernel cannot call that function unless nvcc is given
/// --expt-relaxed-constexpr, and without the flag the whole kernel compiles to an empty body.
template <class To, class From>
RANKWISE_ELEMENT To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

/// Rounds `value` to a format of `kBits` bits, of which `kFraction` are the fraction, and returns
/// those bits. A magnitude that is too large gets the bits `overflow`, and a NaN gets `nan`.
template <std::uint32_t kBits, std::uint32_t kFraction>
RANKWISE_ELEMENT std::uint32_t round_to_format(float value, std::uint32_t overflow,
                                               std::uint32_t nan) {
  constexpr std::uint32_t kBias = (1U << (kBits - kFraction - 2)) - 1;
  constexpr std::uint32_t kDropped = 23 - kFraction;
  const auto wide = bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = wide & 0x7fffffffU;
  const std::uint32_t exponent = magnitude >> 23;
  // A normal result drops the low kDropped bits of the significand. A subnormal result drops more,
  // after the implicit leading one has been made explicit. Dropping 25 bits leaves zero.
  const bool normal = exponent >= 128 - kBias;
  const std::uint32_t exact =
      normal ? magnitude - ((127 - kBias) << 23) : (magnitude & 0x7fffffU) | 0x800000U;
  const std::uint32_t wanted = normal ? kDropped : kDropped + 128 - kBias - exponent;
  const std::uint32_t drop = wanted < 25 ? wanted : 25;
  const std::uint32_t below_half = 0x7fffffffU >> (32 - drop);
  const std::uint32_t rounded = (exact + below_half + ((exact >> drop) & 1U)) >> drop;
  const std::uint32_t sign = (wide >> (32 - kBits)) & (1U << (kBits - 1));
  const std::uint32_t number = (rounded < overflow ? rounded : overflow) | sign;
  return magnitude > 0x7f800000U ? nan : number;
}

}  // namespace detail

/// An IEEE 754 binary16 number, which is the element type of DType::Float16.
struct Float16 {
  std::uint16_t bits;  ///< The number as it is stored in memory.

  Float16() = default;

  /// Rounds `value` to the nearest Float16. A value that is too large becomes an infinity.
  RANKWISE_ELEMENT explicit Float16(float value)
      : bits(static_cast<std::uint16_t>(
            detail::round_to_format<16, 10>(value, /*overflow=*/0x7c00, /*nan=*/0x7e00))) {}

  /// Converts to a float, which is always exact.
  RANKWISE_ELEMENT operator float() const {
    const std::uint32_t magnitude = bits & 0x7fffU;
    const std::uint32_t normal = (magnitude << 13) + ((magnitude < 0x7c00U ? 112U : 224U) << 23);
    const auto subnormal = detail::bit_cast<std::uint32_t>(
        static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F);
    const std::uint32_t sign = (bits & 0x8000U) << 16;
    return detail::bit_cast<float>(sign | (magnitude < 0x400U ? subnormal : normal));
  }
};

/// A bfloat16 number, which is the upper half of a float and the element type of DType::BFloat16.
struct BFloat16 {
  std::uint16_t bits;  ///< The number as it is stored in memory.

  BFloat16() = default;

  /// Rounds `value` to the nearest BFloat16.
  RANKWISE_ELEMENT explicit BFloat16(float value) {
    const auto wide = detail::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = (wide + 0x7fffU + ((wide >> 16) & 1U)) >> 16;
    bits = static_cast<std::uint16_t>((wide & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : rounded);
  }

  /// Converts to a float, which is always exact.
  RANKWISE_ELEMENT operator float() const {
    return detail::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
  }
};

}  // namespace rankwise
