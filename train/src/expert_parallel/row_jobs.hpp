// Copies and sums the rows that a list of indices selects, on the host or a GPU. ExpertParallel
// uses it to sort rows before and after an alltoall. It is also compiled by nvcc, through
// kernels.cu.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "rankwise/detail/kernel.hpp"
#include "rankwise/detail/pack.hpp"

namespace rankwise::train {

/// A job, as rankwise/detail/kernel.hpp defines it, that implements gather_rows(). A unit is one
/// pack of a row of `out`.
struct GatherRowsJob {
  const std::uint8_t* in;
  std::uint8_t* out;
  const std::int64_t* indices;
  std::int64_t count;
  std::int64_t in_rows;
  std::int64_t out_rows;
  std::int64_t row_bytes;
  std::int64_t divisor;

  RANKWISE_ELEMENT void run(std::int64_t first, std::int64_t stride) const {
    using Bytes = detail::Pack<std::uint8_t>;
    const std::int64_t packs = count / out_rows;
    for (std::int64_t unit = first; unit < count; unit += stride) {
      const std::int64_t row = unit / packs;
      const std::int64_t at = (unit - row * packs) * detail::kPackBytes;
      const std::int64_t index = indices[row];
      const Bytes pack =
          index < 0 ? Bytes() : Bytes::load(in + index / divisor * row_bytes, at, row_bytes);
      pack.store(out + row * row_bytes, at, row_bytes);
    }
  }
};

/// A job that implements sum_rows(). A unit is one pack of a row of `out`.
struct SumRowsJob {
  const void* in;
  void* out;
  const std::int64_t* indices;
  std::int64_t count;
  std::int64_t in_rows;
  std::int64_t out_rows;
  std::int64_t width;  ///< The elements of a row.
  std::int64_t terms;  ///< The indices for each row of `out`.
  DType dtype;

  /// The type in which elements of type T are added.
  template <class T>
  using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

  template <class Visitor>
  RANKWISE_ELEMENT void visit(Visitor visitor) const {
    if (dtype == DType::Float16) visitor(Float16());
    if (dtype == DType::BFloat16) visitor(BFloat16());
    if (dtype == DType::Float32) visitor(0.0F);
    if (dtype == DType::Float64) visitor(0.0);
  }

  /// Rounds a sum. Processors differ in the NaN that they give, so all become the positive quiet
  /// one.
  template <class T>
  RANKWISE_ELEMENT static T rounded(Sum<T> sum) {
    return T(sum != sum ? std::numeric_limits<Sum<T>>::quiet_NaN() : sum);
  }

  RANKWISE_ELEMENT void run(std::int64_t first, std::int64_t stride) const {
    const std::int64_t packs = count / out_rows;
    visit([&]<class T>(T) {
      for (std::int64_t unit = first; unit < count; unit += stride)
        sum_pack<T>(unit / packs, unit % packs * detail::kLanesOf<T>);
    });
  }

  template <class T>
  RANKWISE_ELEMENT void sum_pack(std::int64_t row, std::int64_t at) const {
    constexpr int kLanes = detail::kLanesOf<T>;
    std::array<Sum<T>, kLanes> sums{};
    RANKWISE_NO_UNROLL
    for (std::int64_t term = row * terms; term < (row + 1) * terms; ++term) {
      if (indices[term] < 0) continue;
      const auto pack =
          detail::Pack<T>::load(static_cast<const T*>(in) + indices[term] * width, at, width);
      RANKWISE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += pack[lane];
    }
    detail::Pack<T> result;
    RANKWISE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) result.set(lane, rounded<T>(sums[lane]));
    result.store(static_cast<T*>(out) + row * width, at, width);
  }
};

// In both functions, `indices` is an Int64 tensor on the device of `in` and `out`, which have rows
// of one size and dtype and do not overlap. On a GPU, the work is queued on the current stream.

/// Sets row i of `out` to row `indices[i] / divisor` of `in`, or to zeros if that index is
/// negative.
void gather_rows(const Tensor& in, const Tensor& indices, std::int64_t divisor, const Tensor& out,
                 const CallSite& site);

/// Sets row i of `out` to 0, and adds to it the rows of `in` that row i of `indices` lists, one
/// after the other. Negative indices are skipped. It takes the dtypes of is_float().
void sum_rows(const Tensor& in, const Tensor& indices, const Tensor& out, const CallSite& site);

}  // namespace rankwise::train
