// Implements assign_micro_batches(). Each replica takes a run of consecutive micro-batches. If its
// contexts reduce after each round, they take that run round-robin, and otherwise each takes a
// consecutive piece of it.

#include "step/micro_batch_assignment.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "rankwise/errors.hpp"

namespace rankwise::train {
namespace {

constexpr int kMaxMicroBatches = 1 << 24;

std::int64_t divide_up(std::int64_t count, std::int64_t by) { return (count + by - 1) / by; }

/// Returns the smallest power of two such that `recipients` runs of that length cover `count`.
std::int64_t subtree_size(std::int64_t count, std::int64_t recipients) {
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(divide_up(count, recipients)));
}

void require_sizes(const AssignmentOptions& options) {
  if (options.micro_batches < 0 || options.micro_batches > kMaxMicroBatches) {
    throw UsageError(fmt::format("micro_batches is {}, but must be from 0 to {}",
                                 options.micro_batches, kMaxMicroBatches));
  }
  for (const auto& [name, size] : {std::pair("context_size", options.context_size),
                                   std::pair("shard_size", options.shard_size)}) {
    if (size >= 1 && options.members % size == 0) continue;
    std::string text = fmt::format("{} is {}, but must divide the group's {} members", name, size,
                                   options.members);
    if (options.elastic && size > 1 && size < options.members) {
      text += fmt::format(
          "\nhint: an elastic job's size changes, so train on the group that without_spares(world, "
          "{}) returns",
          size);
    }
    throw UsageError(text);
  }
  if (options.shard_size % options.context_size != 0 &&
      options.context_size % options.shard_size != 0) {
    throw UsageError(fmt::format("of shard_size {} and context_size {}, one must divide the other",
                                 options.shard_size, options.context_size));
  }
}

/// Assigns every `stride`-th micro-batch from `first` up to, but not including, `end`.
MicroBatchAssignment strided_assignment(std::int64_t first, std::int64_t end, std::int64_t stride,
                                        std::int64_t rounds) {
  MicroBatchAssignment assignment{static_cast<int>(rounds)};
  for (std::int64_t m = first; m < end; m += stride)
    assignment.micro_batches.push_back(static_cast<int>(m));
  return assignment;
}

}  // namespace

MicroBatchAssignment assign_micro_batches(const AssignmentOptions& options, int member) {
  require_sizes(options);
  const std::int64_t contexts = options.contexts();
  const std::int64_t contexts_per_replica = std::max(1, options.shard_size / options.context_size);
  const std::int64_t total = options.total_micro_batches();
  const std::int64_t context = member / options.context_size;
  const std::int64_t index_in_replica = context % contexts_per_replica;

  if (!options.tree_order) {
    const auto start = [&](std::int64_t of_context) { return total * of_context / contexts; };
    const std::int64_t rounds = divide_up(total, contexts);
    return options.reduces_each_round
               ? strided_assignment(start(context - index_in_replica) + index_in_replica,
                                    start(context - index_in_replica + contexts_per_replica),
                                    contexts_per_replica, rounds)
               : strided_assignment(start(context), start(context + 1), 1, rounds);
  }

  const std::int64_t share = std::min(subtree_size(total, contexts / contexts_per_replica), total);
  const std::int64_t first = context / contexts_per_replica * share;
  const std::int64_t end = std::min(first + share, total);
  if (options.reduces_each_round) {
    const auto width =
        static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(contexts_per_replica));
    return strided_assignment(index_in_replica < width ? first + index_in_replica : end, end, width,
                              divide_up(share, width));
  }
  const std::int64_t run = std::min(subtree_size(share, contexts_per_replica), share);
  return strided_assignment(first + index_in_replica * run,
                            std::min(first + (index_in_replica + 1) * run, end), 1, run);
}

}  // namespace rankwise::train
