// The jobs, as rankwise/detail/kernel.hpp defines them, by which StepCounts counts on the host or
// on a GPU. Element 0 of `counts` is a number of samples, and each later element is the number of
// uses of one parameter. This header is also compiled by nvcc, through kernels.cu.
#pragma once

#include <array>
#include <cstdint>

#include "rankwise/detail/kernel.hpp"

namespace rankwise::train {

/// Adds one micro-batch to the `count` elements from `begin` on. The host's numbers travel in the
/// kernel's argument, because a copy from the host would have to wait or to keep a buffer alive.
struct CountBatchJob {
  static constexpr std::int64_t kMaxCount = 4096;
  /// This count keeps the sum over all members negative.
  static constexpr std::int64_t kInvalid = -(std::int64_t{1} << 40);

  std::int64_t* counts;
  std::int64_t begin;
  std::int64_t count;
  const std::int64_t* stored_samples;  ///< The micro-batch's samples. If null, they are `samples`.
  std::int64_t samples;
  bool counts_empty;  ///< Whether a micro-batch without samples uses its parameters too.
  std::array<std::uint64_t, kMaxCount / 64> unused;  ///< Bit i is for element `begin` + i.
  const std::uint64_t* invalid = nullptr;  ///< If it points to anything but 0, the step is invalid.

  RANKWISE_ELEMENT void run(std::int64_t first, std::int64_t stride) const {
    const std::int64_t added = stored_samples != nullptr ? *stored_samples : samples;
    for (std::int64_t i = first; i < count; i += stride) {
      if (begin + i == 0) {
        counts[0] = invalid != nullptr && *invalid != 0 ? kInvalid : counts[0] + added;
      } else if ((added > 0 || counts_empty) && (unused[i / 64] >> i % 64 & 1U) == 0) {
        ++counts[begin + i];
      }
    }
  }
};

/// Sets the uses of all `count` parameters to 0 if there are no samples, or if the step is invalid.
struct ClearUsesJob {
  std::int64_t* counts;
  std::int64_t count;

  RANKWISE_ELEMENT void run(std::int64_t first, std::int64_t stride) const {
    if (counts[0] > 0) return;
    for (std::int64_t i = first; i < count; i += stride) counts[1 + i] = 0;
  }
};

}  // namespace rankwise::train
