// Defines what each reduce op does to one element. All of Rankwise's fold kernels use this code,
// which is why they give the same bits. It is private to tensor/, and may use only what nvcc can
// compile for a GPU with --expt-relaxed-constexpr.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/visit.hpp"
#include "rankwise/detail/pack.hpp"
#include "rankwise/half.hpp"

namespace rankwise::detail {

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

template <class T>
constexpr bool kIsFloat8 = std::is_same_v<T, Float8E4M3> || std::is_same_v<T, Float8E5M2>;

/// True for the floats that have fewer bits than a float, and convert to one exactly.
template <class T>
constexpr bool kIsShortFloat = kIsHalf<T> || kIsFloat8<T>;

/// The type in which partial results of `T` are kept.
template <class T>
using Wide = std::conditional_t<kIsShortFloat<T>, float,
                                std::conditional_t<std::is_same_v<T, BoolByte>, std::uint8_t, T>>;

/// Converts exactly, except that a GPU may change the bits of a Float16 NaN.
template <class T>
RANKWISE_ELEMENT Wide<T> widen(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, Float16>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
  }
#endif
  if constexpr (std::is_same_v<T, BoolByte>) {
    return value.byte != 0 ? 1 : 0;
  } else {
    return value;
  }
}

/// Rounds a result to its element type. Any NaN becomes the positive quiet one.
template <class T>
RANKWISE_ELEMENT T narrow(Wide<T> value) {
#ifdef __CUDA_ARCH__
  // The instruction rounds as Float16 does, but gives another NaN. sm_75 has none for BFloat16.
  if constexpr (std::is_same_v<T, Float16>) {
    std::uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bit_cast<Float16>(value != value ? std::uint16_t{0x7e00} : bits);
  }
#endif
  if constexpr (std::is_floating_point_v<T>) {
    return value != value ? std::numeric_limits<T>::quiet_NaN() : value;
  } else {
    return T{value};
  }
}

/// The type in which `W` is added and multiplied. Integers must wrap on overflow, so they use an
/// unsigned type that is too wide to be promoted to int.
template <class W>
using Arithmetic =
    std::conditional_t<std::is_floating_point_v<W>, W,
                       std::conditional_t<sizeof(W) == 8, std::uint64_t, std::uint32_t>>;

/// Returns an integer that sorts as `value` does, with -0 below +0.
template <class W>
RANKWISE_ELEMENT auto order_key(W value) {
  if constexpr (std::is_floating_point_v<W>) {
    using Key = std::conditional_t<sizeof(W) == 8, std::int64_t, std::int32_t>;
    const auto bits = std::bit_cast<Key>(value);
    return bits < 0 ? bits ^ std::numeric_limits<Key>::max() : bits;
  } else {
    return value;
  }
}

/// Returns NaN if `a` or `b` is NaN, and `chosen` otherwise.
template <class W>
RANKWISE_ELEMENT W unless_nan(W a, W b, W chosen) {
  if constexpr (std::is_floating_point_v<W>) {
    return (a != a || b != b) ? std::numeric_limits<W>::quiet_NaN() : chosen;
  } else {
    return chosen;
  }
}

struct Add {
  template <class W>
  RANKWISE_ELEMENT static W apply(W a, W b) {
    return static_cast<W>(static_cast<Arithmetic<W>>(a) + static_cast<Arithmetic<W>>(b));
  }
};

struct Multiply {
  template <class W>
  RANKWISE_ELEMENT static W apply(W a, W b) {
    return static_cast<W>(static_cast<Arithmetic<W>>(a) * static_cast<Arithmetic<W>>(b));
  }
};

struct Maximum {
  template <class W>
  RANKWISE_ELEMENT static W apply(W a, W b) {
    return unless_nan(a, b, order_key(a) < order_key(b) ? b : a);
  }
};

struct Minimum {
  template <class W>
  RANKWISE_ELEMENT static W apply(W a, W b) {
    return unless_nan(a, b, order_key(b) < order_key(a) ? b : a);
  }
};

struct BitwiseAnd {
  template <class W>
  RANKWISE_ELEMENT static W apply(W a, W b) {
    return static_cast<W>(a & b);
  }
};

struct BitwiseOr {
  template <class W>
  RANKWISE_ELEMENT static W apply(W a, W b) {
    return static_cast<W>(a | b);
  }
};

struct BitwiseXor {
  template <class W>
  RANKWISE_ELEMENT static W apply(W a, W b) {
    return static_cast<W>(a ^ b);
  }
};

/// True if a fold of `T` with `Op` may be computing Avg, and so may have to divide.
template <class T, class Op>
constexpr bool kAverages = std::is_floating_point_v<Wide<T>> && std::is_same_v<Op, Add>;

/// The unsigned counterpart of an integer type. Sums, products and bitwise ops give the same bits
/// for signed and unsigned integers, so both share one kernel.
template <class T>
using Signless = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                             std::type_identity<T>>::type;

template <class T, class Visitor>
RANKWISE_ELEMENT void visit_op(std::type_identity<T> type, ReduceOp op, Visitor& visitor) {
  if (op == ReduceOp::Max) return visitor(type, Maximum());
  if (op == ReduceOp::Min) return visitor(type, Minimum());
  const std::type_identity<Signless<T>> signless;
  if constexpr (!std::is_same_v<T, BoolByte>) {
    if (op == ReduceOp::Sum || op == ReduceOp::Avg) return visitor(signless, Add());
    if (op == ReduceOp::Product) return visitor(signless, Multiply());
  }
  if constexpr (std::is_integral_v<Wide<T>>) {
    if (op == ReduceOp::BitAnd || op == ReduceOp::And) return visitor(signless, BitwiseAnd());
    if (op == ReduceOp::BitOr || op == ReduceOp::Or) return visitor(signless, BitwiseOr());
    if (op == ReduceOp::BitXor) return visitor(signless, BitwiseXor());
  }
}

/// Calls `visitor(std::type_identity<T>{}, Op{})` for a pair that supports() accepts.
template <class Visitor>
RANKWISE_ELEMENT void visit_reduction(DType dtype, ReduceOp op, Visitor visitor) {
  visit_reducible(dtype, [&](auto type) { visit_op(type, op, visitor); });
}

}  // namespace rankwise::detail
