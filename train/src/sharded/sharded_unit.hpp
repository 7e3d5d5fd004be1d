// One member's shards of one unit, and the collectives that gather its values and reduce its
// gradients. Only sharded_data_parallel.cpp uses it, and decides when each function is called.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "rankwise/process_group.hpp"
#include "sharded/flat_parameter.hpp"
#include "step/accumulator.hpp"
#include "step/gradient_compression.hpp"
#include "util/buffer_pool.hpp"

namespace rankwise::train {

/// The groups, options and buffer pools that all units of a member share.
struct ShardResources {
  /// The members that shard one replica of the model among them.
  ProcessGroup shard_group;
  /// The members that hold the same shards as this one. It is empty if there is only one replica.
  std::optional<ProcessGroup> replicate_group;
  Device device;
  int rounds;
  bool tree_order;
  bool reduces_each_round;
  bool accumulates_in_place;
  /// Whether the current step launches each call as soon as it has made it.
  bool launches_at_once = false;
  /// Whether the units are the experts' part of another object's step.
  bool of_experts = false;
  /// The memory in which the gradients are summed over the rounds.
  detail::CollectiveMemory sums;
  // The pools are separate, so that a buffer is reused for tensors of the same size. `gradients`
  // holds 16-bit gradients, and `wide_gradients` those in the dtype of the master weights.
  BufferPool weights;
  BufferPool gradients;
  BufferPool wide_gradients;
  // These two serve the reduce-scatters in `shard_group`, and the allreduces in `replicate_group`.
  GradientCompression to_shards;
  GradientCompression to_replicas;

  /// Returns the size of all pooled buffers.
  std::size_t bytes() const {
    return weights.bytes() + gradients.bytes() + wide_gradients.bytes() + to_shards.bytes() +
           to_replicas.bytes();
  }
};

/// Holds one member's shards of a unit. All members must call the functions that communicate in the
/// same order.
class ShardedUnit {
 public:
  /// `index` is the unit's position in the model. `resources` must outlive this object.
  ShardedUnit(std::size_t index, Unit unit, ShardResources& resources, const CallSite& site);

  const Unit& declaration() const { return unit_; }
  /// Returns the flag Parameter::used of the unit's parameter with this index.
  const std::shared_ptr<bool>& used(std::size_t parameter) const { return used_[parameter]; }
  /// Returns the ranges of the unit's parameters that this member holds.
  Parameters local_parameters() const;
  /// Throws a RaceError if a call in flight writes the master weights.
  void check_masters(std::string_view what, const CallSite& site) const;
  /// Returns the size of the master weights and accumulated gradients, without pooled buffers.
  std::size_t bytes() const;

  /// Collective: calls `fill`, broadcasts the values from rank 0 of `all`, and keeps this member's
  /// shards of them.
  void initialize(const ShardedDataParallel::Use& fill, const ProcessGroup& all,
                  const CallSite& site);

  /// Starts the allgather of the values, unless they are already gathered or in flight.
  void gather(const CallSite& site);
  /// Makes the current stream wait for the allgather.
  void wait_for_values(const CallSite& site);
  /// Waits for the allgather, and returns the gathered values to the pool.
  void free_values(const CallSite& site);
  /// Returns views of the unsharded parameters, after wait_for_values(). With a `round`, they have
  /// that round's gradients, which start as zeros.
  Parameters whole(std::optional<int> round, const CallSite& site);

  /// Takes the unsharded gradients as the result of `round`, and starts their reduce-scatter.
  /// Without `reduces_each_round`, it only accumulates them until the last round. An `idle` member
  /// contributes negative zeros. Returns the tensors whose reduction it started.
  std::vector<Tensor> start_reduction(int round, bool idle, const CallSite& site);
  /// Waits for the reduce-scatter, if one was started, and frees the unsharded gradients. After the
  /// last round, it starts the allreduce over the replicate group, if there is one.
  void finish_reduction(const CallSite& site);
  /// Waits for the last reduction of the step.
  void wait_for_sums(const CallSite& site);
  /// Appends the sums of this member's shards, with their padding.
  void append_sums(std::vector<Tensor>& sums) const;

  /// Destroys all handles, and returns all buffers to their pools.
  void release_buffers() noexcept;

 private:
  /// The buffers and handles that exist only during a step. The handles are declared last, so that
  /// they are destroyed before the buffers are released.
  struct StepState {
    std::optional<BufferPool::Allocation> values;
    /// By round. There are several only if a pipeline's forward passes write them.
    std::map<int, BufferPool::Allocation> gradients;
    /// The gradients in a round's reduce-scatter.
    std::optional<BufferPool::Allocation> reduce_input;
    /// What `reduction` sends.
    BufferPool::Allocation sent;
    /// Whether the model has been lent the accumulator's sum.
    bool has_lent_sum = false;
    CommHandle allgather;
    CommHandle reduction;
  };

  /// This member's shard of one FlatParameter.
  struct FlatShard {
    FlatParameter flat;
    /// The weights. They are float32 if the parameters are trained and have 16 bits.
    Tensor master;
    /// The gradient of `master`, unless the parameters are frozen.
    Tensor gradient;
    /// Sums over the rounds: only the shard with `reduces_each_round`, and otherwise the
    /// unsharded gradients.
    std::optional<Accumulator> accumulator;
    StepState step;
  };

  const Tensor& gradients_of(FlatShard& shard, int round, const CallSite& site);
  /// Returns the round's unsharded gradients, in the dtype of the master weights.
  BufferPool::Allocation take_term(FlatShard& shard, int round, bool idle, const CallSite& site);
  /// Returns whether the step's only term of the sum goes straight into the accumulator.
  bool has_single_term() const {
    return !resources_->reduces_each_round && resources_->rounds == 1;
  }
  /// Returns whether the model writes to the accumulator's sum itself.
  bool lends_sum(const FlatShard& shard) const;
  /// Returns the handle of a call that has just been made, after launching it if the step does so.
  CommHandle in_flight(CommHandle call, const CallSite& site) const;
  std::string label(std::string_view what) const;
  Shape whole_shape(const FlatParameter& flat) const;
  /// Returns this member's slice of an unsharded flat tensor.
  Tensor local_shard(const Tensor& whole) const;

  std::size_t index_;
  Unit unit_;
  ShardResources* resources_;
  std::vector<FlatShard> shards_;
  std::vector<std::shared_ptr<bool>> used_;
  std::optional<int> reducing_round_;  // The round whose reduce-scatter is in flight.
};

}  // namespace rankwise::train
