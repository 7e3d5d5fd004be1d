// ElasticState, which carries a training run's State from one generation of run_elastic() to the
// next. This header is public, and docs/elastic-training.md shows its use. Only the rank's own
// thread may use an object.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <source_location>

#include "rankwise/process_group.hpp"
#include "rankwise/train/checkpoints.hpp"
#include "rankwise/train/state.hpp"

namespace rankwise::train {

/// Counts the steps of a run, and makes each of them count on all survivors or on none. The program
/// builds its model and its State anew in each generation, under any layout, and then this object:
///
///     train::ElasticState elastic(world, state);
///     while (elastic.step() < steps) {
///       admit_newcomers(world);
///       replicas.compute_gradients(backward);
///       elastic.commit([&] { optimizer.step(); sampler.advance(); });
///     }
///
/// Parameters and the state of Sgd and AdamW may change only within commit(), or before the run's
/// first one. All other entries may change at any time, and each commit copies them.
///
/// Outside run_elastic(), it only loads the latest checkpoint and counts the steps.
class ElasticState {
  using Here = std::source_location;

 public:
  /// Where the constructor has found the state.
  enum class Origin {
    Start,       ///< Nowhere. It has left the state unchanged, and the step is 0.
    Checkpoint,  ///< In the latest checkpoint.
    Members,     ///< In the members' memory, as of the last commit of an earlier generation.
  };

  /// Collective on the whole world: fills the state with what the members have kept. If they have
  /// kept nothing, or some element was only on lost members, it loads the latest of `checkpoints`,
  /// which may be null. Whatever the state views must outlive this object, and a generation may
  /// have only one such object.
  ///
  /// Throws a MismatchError if the members' parts leave a gap or overlap, or if a tensor has
  /// another dtype or shape than before. It also throws what Checkpoints::load_latest() does.
  ElasticState(ProcessGroup world, const State& state, Checkpoints* checkpoints = nullptr,
               CallSite site = Here::current());
  ElasticState(const ElasticState&) = delete;
  ElasticState& operator=(const ElasticState&) = delete;
  /// Under run_elastic(), copies this rank's pieces to the host for the next generation.
  ~ElasticState();

  /// Returns the number of steps that count so far, including those of earlier generations and of
  /// the checkpoint.
  std::int64_t step() const { return step_; }
  /// Returns where the constructor has found the state.
  Origin origin() const { return origin_; }
  /// Returns whether the state was lost with its members, so that the run has gone back to a
  /// checkpoint or to the start. Rank 0 has then said so on standard error.
  bool went_back() const { return went_back_; }

  /// Collective on the whole world: ends a step, by running `update` as rankwise::commit() does. A
  /// later generation gets the state as it is when `update` returns. Within `update`, step() does
  /// not count this step yet.
  ///
  /// Under run_elastic() on the simulator, it throws a UsageError if a parameter or an optimizer's
  /// state has changed since the last commit.
  void commit(const std::function<void()>& update, CallSite site = Here::current());

 private:
  class StateKeeper;

  ProcessGroup world_;
  std::int64_t step_ = 0;
  Origin origin_ = Origin::Start;
  bool went_back_ = false;
  std::unique_ptr<StateKeeper> keeper_;  // It is null outside run_elastic().
};

/// Collective: returns the group of the first ranks of `group`, as many as make a multiple of
/// `multiple`, such as a `shard_size`. The other ranks are spares, and get nothing. A spare makes
/// an ElasticState with an empty State, and follows the world's commits and saves. Without spares,
/// it returns `group` and makes no call. Throws a UsageError unless `multiple` is from 1 to the
/// group's size.
std::optional<ProcessGroup> without_spares(const ProcessGroup& group, int multiple,
                                           CallSite site = std::source_location::current());

}  // namespace rankwise::train
