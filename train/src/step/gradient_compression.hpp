// Rounds sums of gradients to 16 bits before they are sent to other members, as the option
// `gradient_dtype` asks. DataParallel and ShardedUnit use it around their reductions.
#pragma once

#include <cstdint>
#include <optional>

#include "util/buffer_pool.hpp"

namespace rankwise::train {

/// Throws a UsageError for a `gradient_dtype` that cannot be used.
void require_gradient_dtype(std::optional<DType> dtype, bool tree_order);

/// The step's number of samples is not known when a reduction starts, so its sums are undivided. In
/// float16 they therefore travel divided by a power of two, which is at least the number of their
/// terms. A reduction then overflows only if one term, a micro-batch's gradient, would.
class GradientCompression {
 public:
  GradientCompression() = default;
  /// Each reduction adds up at most `terms` gradients of micro-batches, over the members of
  /// `group`. Nothing is compressed without a `dtype`, or if there is only one member.
  GradientCompression(std::optional<DType> dtype, const ProcessGroup& group, std::int64_t terms,
                      detail::CollectiveMemory memory);

  /// Returns the tensor to reduce in place of `sum`, with the same shape and name. That may be
  /// `sum` itself. Otherwise `sum` is undefined until decompress().
  BufferPool::Allocation compress(const Tensor& sum, const CallSite& site);
  /// Sets `sum`, or a range of it, to the same range of what compress() has returned.
  void decompress(const Tensor& reduced, const Tensor& sum, const CallSite& site) const;

  std::size_t bytes() const { return pool_.bytes(); }

 private:
  std::optional<DType> dtype_;
  double divisor_ = 1;
  BufferPool pool_;
};

}  // namespace rankwise::train
