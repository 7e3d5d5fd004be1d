// Implements StageRunner. For each micro-batch, a stage sends its output to the next stage and the
// gradient of its input to the previous one.

#include "pipeline/stage_runner.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "data_parallel/step_counts.hpp"
#include "rankwise/detail/group/local_access.hpp"
#include "util/capture.hpp"
#include "util/queued_launches.hpp"

namespace rankwise::train {

StageRunner::StageRunner(const ProcessGroup& group, const detail::HelperCall& call,
                         const Stage& stage, BufferPool& pool, StagePlan plan)
    : group_(group),
      call_(call),
      stage_(stage),
      pool_(pool),
      plan_(std::move(plan)),
      device_(stage.device.value_or(group.device())) {
  require(bool{stage.forward}, "forward");
  require(!with_backward() || stage.backward, "backward");
  require(!with_backward() || !is_last() || stage.loss, "loss");
  require(is_first() || stage.input_shape, "input_shape");
  require(is_last() || stage.output_shape, "output_shape");
  if (device_ != group.device() && is_capturing(group.device()))
    call.refuse(fmt::format("a CUDA graph cannot hold a stage on {}", to_string(device_)));
}

Tensor StageRunner::run(const Action& action) {
  const int round = action.micro_batch;
  const auto found = std::ranges::find(plan_.actions.subspan(position_), action);
  position_ = found - plan_.actions.begin() + 1;
  if (action.pass == Action::Pass::Forward) {
    forward();
  } else {
    // This looks at the whole schedule, with its idle passes. The pipelines of all replicas then
    // make their transfers at the same places among the replicas' collectives.
    const bool again =
        position_ < plan_.actions.size() && plan_.actions[position_].pass == action.pass;
    receive_gradients(round + (again ? 2 : 1));
    backward();
  }
  return plan_.samples.slice(round, round + 1).reshape({});
}

void StageRunner::forward() {
  receive_inputs(forwarded_ + (is_first() ? 1 : 2));
  BatchState& state = state_of(forwarded_++);
  MicroBatch& batch = state.batch;
  if (stage_.output_shape) {
    batch.output = zeros(state, stage_.output_shape(batch.index));
    if (with_backward() || is_last()) batch.output_gradient = zeros(state, batch.output.shape());
  }
  state.input_recv.wait(Stream::current(device_), call_.site);
  stage_.forward(batch);
  if (is_last() && stage_.loss) {
    const std::int64_t samples = stage_.loss(batch);
    if (samples < 0) call_.refuse(fmt::format("a micro-batch cannot have {} samples", samples));
    write_samples(samples, state.samples, call_.site);
  }
  if (!is_last()) state.output_send = send(group_, batch.output.named("activations"), next());
  if (!with_backward()) retire();
}

void StageRunner::backward() {
  if (!is_first()) receive_inputs(forwarded_ + 1);
  BatchState& state = in_flight_.front();
  MicroBatch& batch = state.batch;
  state.output_send.wait(Stream::current(device_), call_.site);
  state.gradient_recv.wait(Stream::current(device_), call_.site);
  state.samples_recv.wait(Stream::current(state.samples.device()), call_.site);

  if (!is_first()) batch.input_gradient = zeros(state, batch.input.shape());
  stage_.backward(batch);
  if (!is_first()) {
    receive_inputs(batch_count());
    state.gradient_send = send(group_, batch.input_gradient.named("gradient"), previous());
    state.samples_send = send(samples_group(), state.samples, previous());
  }
  retire();
}

void StageRunner::require(bool holds, std::string_view member) const {
  if (!holds) call_.refuse(fmt::format("stage {} has no `{}`", group_.rank(), member));
}

Tensor StageRunner::zeros(BatchState& state, const Shape& shape) {
  return state.allocations.emplace_back(pool_.zeros(shape, stage_.dtype, device_, call_.site))
      .tensor;
}

CommHandle StageRunner::send(const ProcessGroup& group, const Tensor& tensor, int to) const {
  return launch_if_queued(group, group.isend(tensor, to, call_.site), call_.site);
}

CommHandle StageRunner::receive(const ProcessGroup& group, const Tensor& tensor, int from) const {
  return launch_if_queued(group, group.irecv(tensor, from, call_.site), call_.site);
}

void StageRunner::receive_inputs(int count) {
  if (!is_first() && with_backward())
    count = std::min(count, plan_.inputs_before_gradient[retired_count_]);
  for (; inputs_posted_ < std::min(count, batch_count()); ++inputs_posted_) {
    BatchState& state = in_flight_.emplace_back();
    MicroBatch& batch = state.batch;
    batch.index = plan_.micro_batches[inputs_posted_];
    // The shapes differ so that a queued stage and one that is not get a MismatchError.
    state.samples = plan_.samples.slice(inputs_posted_, inputs_posted_ + 1)
                        .reshape(plan_.queued ? Shape{} : Shape{1})
                        .named(plan_.queued ? "queued samples" : "samples");
    if (stage_.input_shape) batch.input = zeros(state, stage_.input_shape(batch.index));
    if (!is_first())
      state.input_recv = receive(group_, batch.input.named("activations"), previous());
  }
}

void StageRunner::receive_gradients(int count) {
  for (; !is_last() && gradients_posted_ < std::min(count, batch_count()); ++gradients_posted_) {
    BatchState& state = state_of(gradients_posted_);
    state.gradient_recv = receive(group_, state.batch.output_gradient.named("gradient"), next());
    state.samples_recv = receive(samples_group(), state.samples, next());
  }
}

void StageRunner::retire() {
  wait_for_retired();
  retired_ = std::move(in_flight_.front());
  in_flight_.pop_front();
  ++retired_count_;
}

void StageRunner::wait_for_retired() {
  if (!retired_) return;
  retired_->output_send.wait(Stream::current(device_), call_.site);
  retired_->gradient_send.wait(Stream::current(device_), call_.site);
  retired_->samples_send.wait(Stream::current(retired_->samples.device()), call_.site);
  for (const BufferPool::Allocation& allocation : retired_->allocations)
    detail::check_local_write(allocation.tensor, call_.name, call_.site);
  retired_.reset();
}

}  // namespace rankwise::train
