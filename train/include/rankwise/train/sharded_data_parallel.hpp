#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <source_location>
#include <string>
#include <vector>

#include "rankwise/train/replicas.hpp"

namespace rankwise::train {

/// A parameter without memory.
struct Declaration {
  std::string name;
  Shape shape;
  DType dtype = DType::Float32;  ///< In which the model computes.
  bool frozen = false;           ///< It has no gradient, and is never stepped.
  std::optional<Part> part;      ///< Its block, under tensor parallelism.
};

/// Parameters that are gathered together, such as a layer's.
struct Unit {
  std::string name;
  std::vector<Declaration> parameters;
  /// It stays whole through a step, and may be used at any time and often: for tied weights.
  bool resident = false;
};

/// What a member holds only a share of. Each includes those before it.
enum class Sharding {
  Optimizer = 1,  ///< ZeRO 1
  Gradients = 2,  ///< ZeRO 2
  Weights = 3,    ///< ZeRO 3
};

/// All members give the same, but for the index of a GPU.
struct ShardingOptions {
  Sharding sharding = Sharding::Weights;
  /// So many consecutive members, such as a node's, share one replica. 0 means all.
  int shard_size = 0;
  /// The units that are gathered ahead of the one in use.
  int prefetch = 1;
  std::optional<Device> device;  ///< Left empty, the group's.

  // As in DataParallelOptions.
  int micro_batches = 0;
  bool tree_order = false;
  int context_size = 1;
};

/// Data parallelism for a model that does not fit one member. It owns the parameters, and lends
/// them to the model one unit at a time. parameters() are this member's shards: flat, in float32
/// where the model has 16 bits, and without those of which it holds nothing.
class ShardedDataParallel : public Replicas {
  using Here = std::source_location;

 public:
  /// Gets a unit's parameters in their declared order, whole and aligned to 64 bytes. They are
  /// valid until it returns.
  using Use = std::function<void(const Parameters&)>;
  /// The same, to fill in values that are zero. It is called for each unit in turn.
  using Initialize = std::function<void(std::size_t unit, const Parameters&)>;

  /// Collective: every member takes rank 0's values. Units are in the forward pass's order.
  ShardedDataParallel(const ProcessGroup& group, const std::vector<Unit>& units,
                      const Initialize& initialize, ShardingOptions options = {},
                      CallSite site = Here::current());

  /// Lends a unit's values. Within a micro-batch, units come in rising order, and each member may
  /// leave out any. Outside a step, it is collective.
  void forward(std::size_t unit, const Use& use, CallSite site = Here::current());
  /// Lends its values and gradients. After the forward pass, units come in falling order, and one
  /// that is left out counts as unused.
  void backward(std::size_t unit, const Use& use, CallSite site = Here::current());

  /// The most memory that it has held so far, without an optimizer's. Meta tensors count too.
  std::size_t bytes() const;
};

}  // namespace rankwise::train
