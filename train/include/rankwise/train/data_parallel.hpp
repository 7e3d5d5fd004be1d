// Data parallelism in which every member holds the whole model, like PyTorch's
// DistributedDataParallel. This header is public, and docs/training.md shows its use. Only one
// thread at a time may use an object.
#pragma once

#include <cstddef>
#include <optional>
#include <source_location>
#include <string_view>

#include "rankwise/train/replicas.hpp"

namespace rankwise::train {

/// The options of DataParallel. All members must pass the same values.
struct DataParallelOptions {
  /// The number of micro-batches in a step, over all members together. 0 means one for each member,
  /// or under context parallelism one for every `context_size` members.
  int micro_batches = 0;
  /// Whether to sum the micro-batches in the tree order of fold(), which gives the gradients the
  /// same bits for every size of group. Each member then takes 2^k consecutive micro-batches, which
  /// may leave the last members idle, and keeps k more copies of the gradients. On NCCL, the sums
  /// are then exact whatever the config says.
  bool tree_order = false;
  /// Gradients are allreduced in buckets of at most this many bytes. A larger gradient gets a
  /// bucket of its own. The size changes no bits, except in NCCL's own sums.
  std::size_t bucket_bytes = std::size_t{25} << 20;
  /// The size of a context-parallel group, which must divide the size of the whole group. This many
  /// consecutive members get the same micro-batches, and each of them computes and counts only its
  /// own tokens.
  int context_size = 1;
  /// Whether this object trains a model of its own. Its steps are then never taken for those of
  /// another object's experts or dense layers, and always divide by their own number of samples.
  bool separate_model = false;
  /// Whether each trained 16-bit parameter gets float32 master weights. In parameters(), it then
  /// has those as its `value`, a float32 `gradient`, and the model's weights as `working_value`.
  /// The masters are copied from the model's weights once, by the constructor. If only one of the
  /// two is changed before the first step, that step throws a UsageError.
  bool master_weights = false;
  /// Float16 or BFloat16 sends the gradients in that dtype. Each member still adds up its own
  /// micro-batches in float32. A float16 sum overflows only if the gradient of one micro-batch is
  /// beyond float16's range. The rounding depends on the group, so `tree_order` refuses it.
  std::optional<DType> gradient_dtype;
  /// If it is n, every n-th step begins by comparing a hash of the members' trained weights. If
  /// they differ, all members get a MismatchError that names a parameter and the ranks. The host
  /// waits for the GPU in those steps, and a CUDA graph holds no such check. 0 means never.
  int check_every = 0;
};

/// Averages the gradients of a model of which each member has a whole copy. The model owns its
/// memory, and this class keeps views of it. Gradients are allreduced in buckets, from the last
/// parameter to the first, and 16-bit gradients are summed in float32. Replicas declares the
/// functions that run a step.
class DataParallel : public Replicas {
 public:
  /// Collective: broadcasts the values of all parameters, including frozen ones, from the group's
  /// rank 0. Members whose parameters differ in name or shape, or in which are frozen, get a
  /// MismatchError. Throws a UsageError for invalid options or an invalid parameter, such as one
  /// that repeats the name or shares the memory of another.
  DataParallel(const ProcessGroup& group, const Parameters& parameters,
               DataParallelOptions options = {}, CallSite site = std::source_location::current());

  /// Declares that the gradient of parameter `name` is final for the current micro-batch. In the
  /// member's last micro-batch, a bucket whose gradients are all ready is then reduced while the
  /// backward pass continues.
  ///
  /// The call is optional: without it, all buckets start when the callback returns. Call it only
  /// from the backward callback, and at most once for a parameter in each micro-batch. Anything
  /// else is a UsageError. On the simulator, a later change of the gradient is a RaceError. If
  /// several chunks of a pipeline stage list the parameter, only the call in the lowest one counts.
  void ready(std::string_view name, CallSite site = std::source_location::current());
};

}  // namespace rankwise::train
