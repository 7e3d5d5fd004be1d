// The kernel that converts between dtypes, as a Job (see rankwise/detail/kernel.hpp). The CPU and
// the GPU share convert_element(). Outside this folder, only the
// CUDA test double uses it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "kernels/element.hpp"
#include "kernels/visit.hpp"

namespace rankwise::detail {

/// Rounds toward zero, and sets the last bit if anything was lost. Rounding that float again, to
/// 16 or 8 bits, gives what one rounding of `exact` would.
RANKWISE_ELEMENT float round_to_odd(double exact) {
  const auto nearest = static_cast<float>(exact);
  if (nearest == exact || nearest != nearest) return nearest;
  const auto bits = std::bit_cast<std::uint32_t>(nearest);
  const bool went_outward = exact > 0 ? nearest > exact : nearest < exact;
  return std::bit_cast<float>((went_outward ? bits - 1 : bits) | 1U);
}

/// Does the same for an integer. Low bits that a double cannot hold are merged into one sticky bit.
template <std::integral Integer>
RANKWISE_ELEMENT float round_to_odd(Integer exact) {
  bool negative = false;
  if constexpr (std::is_signed_v<Integer>) negative = exact < 0;
  auto magnitude = static_cast<std::uint64_t>(exact);
  if (negative) magnitude = 0 - magnitude;
  if (magnitude >> 53 != 0 && (magnitude & 0x7ffU) != 0) magnitude = (magnitude >> 11 | 1U) << 11;
  const float rounded = round_to_odd(static_cast<double>(magnitude));
  return negative ? -rounded : rounded;
}

template <class To, class From>
RANKWISE_ELEMENT To convert_element(From value) {
  if constexpr (kIsShortFloat<From>) {
    return convert_element<To>(static_cast<float>(value));  // This keeps the bits of a NaN.
  } else if constexpr (std::is_same_v<From, BoolByte>) {
    return convert_element<To>(widen(value));
  } else if constexpr (std::is_same_v<To, BoolByte>) {
    return {static_cast<std::uint8_t>(value != 0)};
  } else if constexpr (kIsShortFloat<To> && std::is_same_v<From, float>) {
    return narrow<To>(value);
  } else if constexpr (kIsShortFloat<To>) {
    return narrow<To>(round_to_odd(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (value != value) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    return static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

/// Between floats, a pack has 16 bytes of the wider type. Other pairs are converted one element at
/// a time, because they are rare, and so many that packs would make the kernel slow to compile.
template <class From, class To>
constexpr int kConvertLanes =
    std::is_floating_point_v<Wide<From>> && std::is_floating_point_v<Wide<To>>
        ? std::min(kLanesOf<From>, kLanesOf<To>)
        : 1;

/// Calls `visitor` with the element types of two different dtypes.
template <class Visitor>
RANKWISE_ELEMENT void visit_conversion(DType from, DType to, Visitor visitor) {
  visit(from, [&]<class From>(std::type_identity<From> in) {
    visit(to, [&]<class To>(std::type_identity<To> out) {
      if constexpr (!std::is_same_v<From, To>) visitor(in, out);
    });
  });
}

struct ConvertJob {
  const void* in;
  void* out;
  std::int64_t elements;
  std::int64_t count;  // The number of packs.
  DType from;
  DType to;

  RANKWISE_ELEMENT void run(std::int64_t first, std::int64_t stride) const {
    visit_conversion(from, to,
                     [&]<class From, class To>(std::type_identity<From>, std::type_identity<To>) {
                       map_packs<From, To, kConvertLanes<From, To>>(
                           in, out, elements, first, stride,
                           [](From value) { return convert_element<To>(value); });
                     });
  }
};

}  // namespace rankwise::detail
