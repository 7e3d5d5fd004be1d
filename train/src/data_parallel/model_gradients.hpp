// Prepares the model's own gradient tensors for each pass of a step. In a pipeline, the passes of
// several micro-batches take turns with those tensors, so what one has written is kept aside while
// the others run. Only DataParallel uses it.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "data_parallel/write_check.hpp"
#include "step/chunk_map.hpp"
#include "util/buffer_pool.hpp"

namespace rankwise::train {

/// A gradient is zero while a chunk runs that does not use it. So a write from such a chunk is
/// found before the gradient's next use. Only the gradients that are kept aside take memory, and
/// most models have none.
class ModelGradients {
 public:
  /// The call and the map must live until release().
  struct Step {
    const detail::HelperCall* call = nullptr;
    const ChunkMap* chunks = nullptr;
    bool queued = false;
    /// Whether the GPU looks for wrong writes, so that the host need not wait for it.
    bool checks_on_gpu = false;
  };

  /// Adds the gradient of the model's next parameter. One that `is_sum` is reduced in place, so it
  /// keeps what its last pass has left.
  void add(std::string name, Tensor tensor, bool is_sum);
  const Tensor& operator[](std::size_t index) const { return gradients_[index].tensor; }

  /// Prepares for steps with `checks_on_gpu`. Returns the flag that such a check raises.
  const Tensor& prepare_checks(const Device& gpu, const CallSite& site);
  /// Throws a UsageError if the GPU has reported a wrong write in an earlier step.
  void begin_step(const Step& step);
  /// Sets the chunk's gradients to zero, or to what the round's earlier passes have left in them.
  void begin_pass(const StepPass& pass);
  /// Call it after the member's last pass.
  void end_passes();
  void end_step() const;
  void release() noexcept;

 private:
  using Indices = std::vector<std::size_t>;

  struct Gradient {
    std::string name;
    Tensor tensor;
    bool is_sum;
  };

  const CallSite& site() const { return step_.call->site; }
  bool can_report() const;
  template <class Predicate>
  Indices select(Predicate is_wanted) const;
  Indices used_by(int chunk) const;
  /// Returns for every gradient whether it is among `indices` and is not zero. It waits for the
  /// GPU.
  std::vector<bool> find_written(const Indices& indices);
  /// Leaves zeros in the gradients of a pass that has ended, and keeps what its round still needs.
  void put_aside(const StepPass& pass);
  void save(int round, std::size_t index);
  Indices written_by_forward(const Indices& used);
  /// Returns one of the gradients that is not zero, unless the GPU does the check.
  std::optional<std::size_t> find_wrong_write(const Indices& indices);
  void require_untouched(const Indices& indices);

  std::vector<Gradient> gradients_;
  Step step_;
  std::optional<StepPass> last_pass_;
  std::optional<WriteCheck> write_check_;
  BufferPool pool_;
  BufferPool flags_;
  std::map<std::pair<int, std::size_t>, BufferPool::Allocation> saved_;  // By round and index.
};

}  // namespace rankwise::train
