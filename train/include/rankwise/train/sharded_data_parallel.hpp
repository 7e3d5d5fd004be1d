// Data parallelism with sharded optimizer state, gradients and weights, like ZeRO and PyTorch's
// FSDP. This header is public, and docs/sharding.md shows its use. Only one thread at a time may
// use an object, and the callbacks run on that thread.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <source_location>
#include <string>
#include <vector>

#include "rankwise/train/replicas.hpp"

namespace rankwise::train {

/// Describes a parameter whose memory ShardedDataParallel allocates.
struct Declaration {
  std::string name;              ///< Unique among all units.
  Shape shape;                   ///< The shape before sharding, as the callbacks see it.
  DType dtype = DType::Float32;  ///< The dtype in which the model computes.
  bool frozen = false;           ///< A frozen parameter has no gradient, and is never updated.
  std::optional<Part> part;      ///< Under tensor parallelism, this rank's block of the whole.
};

/// A set of parameters that are gathered together, such as those of one layer.
struct Unit {
  std::string name;                     ///< Appears in error messages and traces.
  std::vector<Declaration> parameters;  ///< The callbacks get the parameters in this order.
  /// A resident unit stays gathered through the whole step, and may be used at any time and any
  /// number of times. This suits tied weights.
  bool resident = false;
};

/// What is sharded among the members. The value of each enumerator is its ZeRO stage, so a stage's
/// number may be cast to this type.
enum class Sharding {
  Optimizer = 1,  ///< ZeRO 1 shards the optimizer's state.
  Gradients = 2,  ///< ZeRO 2 also shards the gradients.
  Weights = 3,    ///< ZeRO 3 also shards the weights.
};

/// The options of ShardedDataParallel. All members must pass the same values, except for the index
/// of a GPU in `device`.
struct ShardingOptions {
  /// The ZeRO stage. Stage 1 reduces the gradients once in a step, and the others after
  /// each micro-batch.
  Sharding sharding = Sharding::Weights;
  /// The number of consecutive members, such as those of one node, that shard one replica of the
  /// model among them. It must divide the size of the group. 0 means all members.
  int shard_size = 0;
  /// The number of units that are gathered ahead of the one in use. It is at least 0.
  int prefetch = 1;
  /// The device of the parameters. The default is the group's.
  std::optional<Device> device;

  /// As DataParallelOptions::micro_batches.
  int micro_batches = 0;
  /// As DataParallelOptions::tree_order.
  bool tree_order = false;
  /// As DataParallelOptions::context_size. Of this and `shard_size`, one must divide the other.
  int context_size = 1;
  /// As DataParallelOptions::separate_model.
  bool separate_model = false;
  /// As DataParallelOptions::gradient_dtype.
  std::optional<DType> gradient_dtype;

  /// Whether the model adds its gradients to those that backward() lends, which are then float32
  /// for 16-bit parameters. Under ZeRO 1, or with a `shard_size` of 1, they are the sums of the
  /// member's earlier micro-batches, so nothing is zeroed, converted or added between those. The
  /// model decides the order of these sums, so `tree_order` refuses the option.
  bool accumulate_in_place = false;
};

/// Data parallelism for a model that does not fit on one member. This class owns the
/// parameters, and gathers them for the model one unit at a time. Replicas declares the
/// functions that run a step.
///
/// parameters() returns this member's shards, as 1-D tensors. The shard of a trained 16-bit
/// parameter is a float32 master copy. A parameter of which this member holds no element is
/// left out.
class ShardedDataParallel : public Replicas {
  using Here = std::source_location;

 public:
  /// Gets a unit's parameters in their declared order, gathered and aligned to 64 bytes. The
  /// tensors are valid only until the callback returns. The values are copies, so writing to them
  /// does not change the shards.
  using Use = std::function<void(const Parameters&)>;
  /// Fills in the initial values of unit `unit`, which start as zeros. It gets the parameters as
  /// Use does, and is called on every member for one unit after another.
  using Initialize = std::function<void(std::size_t unit, const Parameters&)>;

  /// Collective: allocates the shards, and fills them with the values that `initialize` gives on
  /// the group's rank 0. If `initialize` is empty, the values are zero. `units` must be in the
  /// order of the forward pass, over all of a pipeline stage's chunks. Throws a UsageError for
  /// invalid options or an invalid declaration, and a MismatchError if the members' units or
  /// options differ.
  ShardedDataParallel(const ProcessGroup& group, const std::vector<Unit>& units,
                      const Initialize& initialize, const ShardingOptions& options = {},
                      CallSite site = Here::current());

  /// Calls `use` with the gathered values of a unit. Within a micro-batch, each unit may be used
  /// once and in rising order, and not from the callback of another; resident units are exempt. A
  /// member may skip any unit, also between two collectives that the model makes with the other
  /// members. In a queued step, all members must then skip it, or none. Outside a step, the call is
  /// collective, and all members must name the same unit.
  void forward(std::size_t unit, const Use& use, CallSite site = Here::current());
  /// Calls `use` with the gathered values of a unit and its gradients, which `use` fills. The
  /// gradients are zero at the unit's first use in a micro-batch, except with the option
  /// `accumulate_in_place`. Call it only within compute_gradients(), after the calls of forward()
  /// and in falling order of unit. The parameters of a unit that is skipped count as unused in that
  /// micro-batch.
  ///
  /// In a pipeline's forward pass, a fused loss may call it in place of a unit's forward(), or
  /// right after that. The micro-batch's backward pass then goes on from those gradients.
  void backward(std::size_t unit, const Use& use, CallSite site = Here::current());

  /// Returns the peak size in bytes of the shards and buffers, without an optimizer's state. Meta
  /// tensors count too.
  std::size_t bytes() const;
};

}  // namespace rankwise::train
