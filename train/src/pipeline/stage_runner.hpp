// Runs the passes and the transfers of one pipeline stage in one step, in the order that
// stage_order.hpp gives them. Only Pipeline uses it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "pipeline/stage_order.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/train/pipeline.hpp"
#include "util/buffer_pool.hpp"

namespace rankwise::train {

/// What one stage does in a step.
struct StagePlan {
  const detail::StageOrder& order;
  /// There is one for each of the order's chunks.
  std::span<const Stage> chunks;
  /// The index of each micro-batch. The stage is idle in the schedule's later ones.
  std::vector<int> micro_batches;
  /// An Int64 element for each micro-batch's number of samples. Only the last stage counts them, so
  /// they are sent back with the gradients of each stage's last chunk.
  Tensor samples;
  /// Whether the host must not wait. Otherwise the samples travel on the host.
  bool queued = false;
};

/// A StageRunner lives on the stack, so that an exception destroys its handles while it unwinds.
class StageRunner {
 public:
  /// Throws a UsageError if a chunk lacks a function that the plan needs.
  StageRunner(const ProcessGroup& group, const detail::HelperCall& call, BufferPool& pool,
              StagePlan plan);

  /// Runs the next action. Returns the micro-batch's element of the plan's `samples`, as a scalar.
  /// The last stage has set it after its last forward pass, and the others after their first
  /// backward pass.
  ///
  /// An idle action only posts receives, so that the pipelines of all replicas make their transfers
  /// at the same places among the replicas' collectives.
  Tensor run_next();
  /// Waits for the last sends.
  void finish() { wait_for_retired(); }

 private:
  /// The state of one micro-batch in one chunk. The handles are declared last, so that they are
  /// destroyed before the buffers are released.
  struct BatchState {
    int chunk = 0;
    MicroBatch batch;
    Tensor samples;
    std::vector<BufferPool::Allocation> allocations;
    CommHandle input_recv;
    CommHandle output_send;
    CommHandle gradient_recv;
    CommHandle samples_recv;
    CommHandle gradient_send;
    CommHandle samples_send;
  };

  void post_receive(const Action& action);
  void forward(int chunk, int round);
  void backward(int chunk, int round);

  /// These two return whether a chunk is the first, or the last, piece of the whole model.
  bool is_first(int chunk) const { return chunk == 0 && group_.rank() == 0; }
  bool is_last(int chunk) const { return has_samples(chunk) && next() == 0; }
  /// Returns whether the counts of samples pass through a chunk.
  bool has_samples(int chunk) const { return chunk == plan_.order.chunks - 1; }
  int previous() const { return (group_.rank() + group_.size() - 1) % group_.size(); }
  int next() const { return (group_.rank() + 1) % group_.size(); }
  bool is_idle(const Action& action) const {
    return action.micro_batch >= std::ssize(plan_.micro_batches);
  }
  Device device_of(int chunk) const { return plan_.chunks[chunk].device.value_or(group_.device()); }
  std::string name_of(int chunk) const;

  void require_functions(int chunk) const;
  /// Allocates the state, with its input, at the first call.
  BatchState& state_of(int chunk, int round);
  Tensor zeros(BatchState& state, const Shape& shape);
  const ProcessGroup& samples_group() const { return plan_.queued ? group_ : call_.group; }
  CommHandle send(const ProcessGroup& group, const Tensor& tensor, int to) const;
  CommHandle receive(const ProcessGroup& group, const Tensor& tensor, int from) const;
  /// Takes the place of a transfer where one member holds all chunks.
  void copy_to_next_chunk(const BatchState& state, int round);

  /// Removes a state whose passes are done. Its last send is waited for later, so that it overlaps
  /// with the next pass.
  void retire(int chunk, int round);
  void wait_for_retired();

  const ProcessGroup& group_;
  const detail::HelperCall& call_;
  BufferPool& pool_;
  StagePlan plan_;
  std::size_t position_ = 0;                             // The index of the next action.
  std::map<std::pair<int, int>, BatchState> in_flight_;  // By chunk and round.
  std::optional<BatchState> retired_;
};

}  // namespace rankwise::train
