#pragma once

#include <cstddef>
#include <source_location>
#include <string_view>

#include "rankwise/train/replicas.hpp"

namespace rankwise::train {

/// All members give the same.
struct DataParallelOptions {
  /// In each step, over all members together. 0 means one for each member, or each context.
  int micro_batches = 0;
  /// Sums the micro-batches in fold()'s tree, so that the gradients have the same bits for every
  /// size of group. Members then take runs of 2^k micro-batches, which may leave the last ones
  /// idle, and keep k more copies of the gradients.
  bool tree_order = false;
  /// Gradients are reduced in buckets of about this size.
  std::size_t bucket_bytes = std::size_t{25} << 20;
  /// For context parallelism: so many consecutive members get the same micro-batches, and each
  /// computes and counts its own tokens of them.
  int context_size = 1;
};

/// Data parallelism over the model's own memory, of which each member has a whole copy.
class DataParallel : public Replicas {
 public:
  /// Collective: every member takes rank 0's values.
  DataParallel(const ProcessGroup& group, const Parameters& parameters,
               DataParallelOptions options = {}, CallSite site = std::source_location::current());

  /// Optional, from within the callback: this gradient is final for this micro-batch. In the last
  /// one, a bucket whose gradients are all ready is reduced while the backward pass goes on.
  void ready(std::string_view name);
};

}  // namespace rankwise::train
