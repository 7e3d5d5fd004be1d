#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <source_location>
#include <string_view>

#include "rankwise/process_group.hpp"
#include "rankwise/train/parameter.hpp"

namespace rankwise::train {

struct DataParallelOptions {
  /// In each step, over all members together. 0 means one for each member.
  int micro_batches = 0;
  /// Sums the micro-batches in fold()'s tree, so that the gradients have the same bits for every
  /// size of group. Members then take runs of 2^k micro-batches, which may leave the last ones
  /// idle, and keep k more copies of the gradients.
  bool tree_order = false;
  /// Gradients are reduced in buckets of about this size.
  std::size_t bucket_bytes = std::size_t{25} << 20;
};

/// Keeps replicas of a model in step: each member computes some of a step's micro-batches, and all
/// end with the mean gradient over every sample.
class DataParallel {
 public:
  /// Computes one micro-batch, numbered over the whole group. It finds the gradients zeroed, leaves
  /// in them the sum over its samples, and returns how many samples those were.
  using Backward = std::function<std::int64_t(int micro_batch)>;

  /// Collective: every member takes rank 0's values.
  DataParallel(const ProcessGroup& group, const Parameters& parameters,
               DataParallelOptions options = {}, CallSite site = std::source_location::current());
  DataParallel(DataParallel&&) noexcept;
  DataParallel& operator=(DataParallel&&) noexcept;
  ~DataParallel();

  /// Collective: runs this member's micro-batches, and leaves the mean in the gradients. Returns
  /// the number of samples over all members; with none, the gradients are zero.
  std::int64_t compute_gradients(const Backward& backward,
                                 CallSite site = std::source_location::current());

  /// Optional, from within `backward`: this gradient is final for this micro-batch. In the last
  /// one, a bucket whose gradients are all ready is reduced while the backward pass goes on.
  void ready(std::string_view name);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace rankwise::train
