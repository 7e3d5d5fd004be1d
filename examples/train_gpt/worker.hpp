// One working rank's model, optimizer and sampler, and its part of each step. It makes calls only
// within the group of the working ranks, so the spares of an elastic job need none.

#pragma once

#include <chrono>
#include <map>
#include <rankwise/train.hpp>
#include <string>

#include "job.hpp"
#include "model.hpp"

namespace gpt {

/// What rank 0 has at the end.
struct Result {
  std::string prediction;  ///< It is empty unless the GPUs are virtual.
  std::map<std::string, Tensor> weights;
};

/// All functions but state(), update() and finish_step() are collectives on the group.
class Worker {
 public:
  Worker(const rankwise::ProcessGroup& group, const Axes& axes, const Job& job);

  rankwise::train::State state();
  /// Loads the weights of --model.
  void load_pretrained();

  /// These three make a step. Only update() changes the weights, and it makes no call.
  void compute_gradients();
  void update();
  void finish_step();

  /// Prints the last step's loss on rank 0.
  void print_step(std::int64_t step) const;
  Result result();

 private:
  rankwise::ProcessGroup group_;
  const Job& job_;
  Layout layout_;
  Settings settings_;
  Model model_;
  rankwise::train::GradientGuard guard_;
  rankwise::train::AdamW optimizer_;
  rankwise::train::Sampler sampler_;
  // A copy to the GPU waits for the current stream, so batches have a stream of their own.
  rankwise::Stream loader_;

  // These describe the latest step.
  std::chrono::nanoseconds start_{};
  std::chrono::nanoseconds step_time_{};
  Tensor loss_;
  std::int64_t tokens_ = 0;
  bool admitted_ = false;
};

}  // namespace gpt
