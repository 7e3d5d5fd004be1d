// Implements reference.hpp with plain loops, one element at a time.

#include "reference.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "rankwise/detail/util/splitmix.hpp"

namespace rankwise::test {
namespace {

template <class T>
constexpr bool kIsFloat = !std::is_integral_v<T>;

template <class Function>
void with_type(DType dtype, Function function) {
  const auto each = [&](auto... zero) {
    ((dtype_of<decltype(zero)>() == dtype ? function(zero) : void()), ...);
  };
  each(bool(), std::int8_t(), std::uint8_t(), std::int16_t(), std::int32_t(), std::uint32_t(),
       std::int64_t(), std::uint64_t(), Float16(), BFloat16(), float(), double(), Float8E4M3(),
       Float8E5M2());
}

template <class W>
W draw_float(std::uint64_t bits) {
  using Limits = std::numeric_limits<W>;
  const std::array<W, 5> rare{0, Limits::denorm_min(), W(0x1p-20), Limits::infinity(),
                              Limits::quiet_NaN()};
  const W magnitude = bits % 251 < rare.size() ? rare[bits % 251]
                                               : (1 + static_cast<W>(bits >> 11) * W(0x1p-53)) *
                                                     static_cast<W>(1 << (bits >> 1 & 7)) / 16;
  return bits % 2 == 0 ? magnitude : -magnitude;
}

template <class W>
W combine_floats(W a, W b, ReduceOp op) {
  if (op == ReduceOp::Product) return a * b;
  if (op == ReduceOp::Sum || op == ReduceOp::Avg || std::isnan(a) || std::isnan(b)) return a + b;
  const bool a_is_less = a == b ? std::signbit(a) : a < b;
  return a_is_less == (op == ReduceOp::Min) ? a : b;
}

template <class W>
W combine_integers(W a, W b, ReduceOp op) {
  const auto x = static_cast<std::uint64_t>(+a);
  const auto y = static_cast<std::uint64_t>(+b);
  if (op == ReduceOp::Max) return std::max(a, b);
  if (op == ReduceOp::Min) return std::min(a, b);
  if (op == ReduceOp::Sum) return static_cast<W>(x + y);
  if (op == ReduceOp::And || op == ReduceOp::BitAnd) return static_cast<W>(x & y);
  if (op == ReduceOp::Or || op == ReduceOp::BitOr) return static_cast<W>(x | y);
  const std::uint64_t result = op == ReduceOp::Product ? x * y : x ^ y;
  return static_cast<W>(result);
}

template <class W, class T>
W tree(const std::vector<const T*>& inputs, std::size_t index, int a, int b, ReduceOp op) {
  if (b - a == 1) return inputs[a][index];
  int p = 1;
  while (2 * p < b - a) p *= 2;
  const W left = tree<W>(inputs, index, a, a + p, op);
  const W right = tree<W>(inputs, index, a + p, b, op);
  if constexpr (kIsFloat<W>) {
    return combine_floats(left, right, op);
  } else {
    return combine_integers(left, right, op);
  }
}

template <class T>
using Wide = std::conditional_t<std::is_class_v<T>, float, T>;

}  // namespace

const std::vector<DType>& all_dtypes() {
  using enum DType;
  static const std::vector kAll{Bool,    Int8,    UInt8,      Int16,     Int32,
                                UInt32,  Int64,   UInt64,     Float16,   BFloat16,
                                Float32, Float64, Float8E4M3, Float8E5M2};
  return kAll;
}

const std::vector<ReduceOp>& all_ops() {
  using enum ReduceOp;
  static const std::vector kAll{Sum, Avg, Product, Max, Min, And, Or, BitAnd, BitOr, BitXor};
  return kAll;
}

bool is_defined(ReduceOp op, DType dtype) {
  using enum ReduceOp;
  if (dtype == DType::Float8E4M3 || dtype == DType::Float8E5M2) return false;
  const bool is_float = dtype == DType::Float16 || dtype == DType::BFloat16 ||
                        dtype == DType::Float32 || dtype == DType::Float64;
  const std::vector<ReduceOp> ops =
      dtype == DType::Bool ? std::vector{Max, Min, And, Or, BitAnd, BitOr, BitXor}
      : is_float           ? std::vector{Sum, Product, Avg, Max, Min}
                           : std::vector{Sum, Product, Max, Min, BitAnd, BitOr, BitXor};
  return std::ranges::count(ops, op) == 1;
}

Tensor sample(DType dtype, const Shape& shape, std::uint64_t seed) {
  Tensor tensor = Tensor::zeros(shape, dtype);
  // A counter through a hash costs nothing to seed, and most samples are small.
  auto random = [counter = detail::splitmix64(seed)]() mutable {
    return detail::splitmix64(counter++);
  };
  with_type(dtype, [&]<class T>(T) {
    for (T& value : tensor.values<T>()) {
      if constexpr (kIsFloat<T>) {
        value = T(draw_float<Wide<T>>(random()));
      } else {
        value = static_cast<T>(std::is_same_v<T, bool> ? random() % 2 : random());
      }
    }
  });
  return tensor;
}

std::vector<Tensor> samples(int ranks, DType dtype, const Shape& shape, std::uint64_t seed) {
  std::vector<Tensor> tensors(ranks);
  for (int rank = 0; rank < ranks; ++rank) tensors[rank] = sample(dtype, shape, seed * 1009 + rank);
  return tensors;
}

Tensor serial_fold(const std::vector<Tensor>& inputs, ReduceOp op) {
  Tensor result = Tensor::zeros(inputs[0].shape(), inputs[0].dtype());
  const auto count = static_cast<int>(inputs.size());
  with_type(result.dtype(), [&]<class T>(T) {
    using W = Wide<T>;
    std::vector<const T*> arrays(count);
    for (int i = 0; i < count; ++i) arrays[i] = inputs[i].values<const T>().data();
    const std::span<T> out = result.values<T>();
    for (std::size_t i = 0; i < out.size(); ++i) {
      W value = tree<W>(arrays, i, 0, count, op);
      if constexpr (kIsFloat<T>) {
        if (op == ReduceOp::Avg) value /= static_cast<W>(count);
        if (std::isnan(value)) value = std::numeric_limits<W>::quiet_NaN();
      }
      out[i] = T(value);
    }
  });
  return result;
}

Tensor concatenated(const std::vector<Tensor>& parts) {
  std::int64_t rows = 0;
  for (const Tensor& part : parts) rows += part.shape()[0];
  Tensor whole = Tensor::zeros(parts[0].shape().row().stacked(rows), parts[0].dtype());
  auto* next = static_cast<std::byte*>(whole.data());
  for (const Tensor& part : parts) {
    next = std::copy_n(static_cast<const std::byte*>(part.data()), part.bytes(), next);
  }
  return whole;
}

Tensor share(const Tensor& whole, const Rows& rows, int rank) {
  const std::int64_t begin = std::accumulate(rows.begin(), rows.begin() + rank, std::int64_t{0});
  return whole.slice(begin, begin + rows[rank]);
}

bool same_bits(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         (a.numel() == 0 || std::memcmp(a.data(), b.data(), a.bytes()) == 0);
}

}  // namespace rankwise::test
