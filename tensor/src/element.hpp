#pragma once

// What a reduction does to one element. Every backend's bits come from here, so this file uses
// nothing that nvcc cannot compile for a GPU (given --expt-relaxed-constexpr).

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "rankwise/half.hpp"
#include "visit.hpp"

namespace rankwise::detail {

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

/// The type in which partial results of `T` are kept.
template <class T>
using Wide = std::conditional_t<kIsHalf<T>, float,
                                std::conditional_t<std::is_same_v<T, BoolByte>, std::uint8_t, T>>;

template <class T>
RANKWISE_ELEMENT Wide<T> widen(T value) {
  if constexpr (std::is_same_v<T, BoolByte>) {
    return value.byte != 0 ? 1 : 0;
  } else {
    return value;
  }
}

/// Rounds a result to its element type. Any NaN becomes the positive quiet one.
template <class T>
RANKWISE_ELEMENT T narrow(Wide<T> value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value != value ? std::numeric_limits<T>::quiet_NaN() : value;
  } else {
    return T{value};
  }
}

/// Integers wrap, so they are added and multiplied unsigned, and never promoted to int.
template <class W>
using Arithmetic =
    std::conditional_t<std::is_floating_point_v<W>, W,
                       std::conditional_t<sizeof(W) == 8, std::uint64_t, std::uint32_t>>;

/// An integer that orders as the value does, with -0 below +0.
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

/// `chosen`, unless `a` or `b` is NaN.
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

struct Larger {
  template <class W>
  RANKWISE_ELEMENT static W apply(W a, W b) {
    return unless_nan(a, b, order_key(a) < order_key(b) ? b : a);
  }
};

struct Smaller {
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

}  // namespace rankwise::detail
