// Implements StageRunner. For each micro-batch, a chunk sends its output to the next stage and the
// gradient of its input to the previous one. The first stage follows the last.

#include "pipeline/stage_runner.hpp"

#include <fmt/format.h>

#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "step/step_counts.hpp"
#include "util/capture.hpp"
#include "util/queued_launches.hpp"

namespace rankwise::train {

StageRunner::StageRunner(const ProcessGroup& group, const detail::HelperCall& call,
                         BufferPool& pool, StagePlan plan)
    : group_(group), call_(call), pool_(pool), plan_(std::move(plan)) {
  if (std::ssize(plan_.chunks) != plan_.order.chunks) {
    call.refuse(fmt::format("it needs a Stage for each of the schedule's {} chunks, but got {}",
                            plan_.order.chunks, plan_.chunks.size()));
  }
  for (int chunk = 0; chunk < plan_.order.chunks; ++chunk) {
    require_functions(chunk);
    if (device_of(chunk) != group.device() && is_capturing(group.device())) {
      call.refuse(
          fmt::format("a CUDA graph cannot hold a stage on {}", to_string(device_of(chunk))));
    }
  }
}

Tensor StageRunner::run_next() {
  for (const Action& later : plan_.order.receives[position_]) {
    if (!is_idle(later)) post_receive(later);
  }
  const Action& action = plan_.order.actions[position_++];
  if (is_idle(action)) return {};
  const int round = action.micro_batch;
  is_forward(action) ? forward(action.chunk, round) : backward(action.chunk, round);
  return scalar_at(plan_.samples, round);
}

void StageRunner::post_receive(const Action& action) {
  BatchState& state = state_of(action.chunk, action.micro_batch);
  if (is_forward(action)) {
    state.input_recv = receive(group_, state.batch.input.named("activations"), previous());
    return;
  }
  state.gradient_recv = receive(group_, state.batch.output_gradient.named("gradient"), next());
  if (has_samples(action.chunk))
    state.samples_recv = receive(samples_group(), state.samples, next());
}

void StageRunner::forward(int chunk, int round) {
  const Stage& stage = plan_.chunks[chunk];
  BatchState& state = state_of(chunk, round);
  MicroBatch& batch = state.batch;
  if (stage.output_shape) {
    batch.output = zeros(state, stage.output_shape(batch.index));
    if (plan_.order.has_backward || is_last(chunk))
      batch.output_gradient = zeros(state, batch.output.shape());
  }
  state.input_recv.wait(Stream::current(device_of(chunk)), call_.site);
  stage.forward(batch);
  if (!is_last(chunk) && group_.size() == 1) {
    copy_to_next_chunk(state, round);
  } else if (!is_last(chunk)) {
    state.output_send = send(group_, batch.output.named("activations"), next());
  } else if (stage.loss) {
    const std::int64_t samples = stage.loss(batch);
    if (samples < 0) call_.refuse(fmt::format("a micro-batch cannot have {} samples", samples));
    write_samples(samples, state.samples, call_.site);
  }
  if (!plan_.order.has_backward) retire(chunk, round);
}

void StageRunner::backward(int chunk, int round) {
  BatchState& state = state_of(chunk, round);
  MicroBatch& batch = state.batch;
  state.output_send.wait(Stream::current(device_of(chunk)), call_.site);
  state.gradient_recv.wait(Stream::current(device_of(chunk)), call_.site);
  state.samples_recv.wait(Stream::current(state.samples.device()), call_.site);

  if (!is_first(chunk)) batch.input_gradient = zeros(state, batch.input.shape());
  plan_.chunks[chunk].backward(batch);
  if (!is_first(chunk) && group_.size() == 1) {
    state_of(chunk - 1, round).batch.output_gradient.copy_from(batch.input_gradient, call_.site);
  } else if (!is_first(chunk)) {
    state.gradient_send = send(group_, batch.input_gradient.named("gradient"), previous());
    if (has_samples(chunk) && group_.rank() > 0)
      state.samples_send = send(samples_group(), state.samples, previous());
  }
  retire(chunk, round);
}

std::string StageRunner::name_of(int chunk) const {
  if (plan_.order.chunks == 1) return fmt::format("stage {}", group_.rank());
  return fmt::format("chunk {} of stage {}", chunk, group_.rank());
}

void StageRunner::require_functions(int chunk) const {
  const auto require = [&](bool holds, std::string_view member) {
    if (!holds) call_.refuse(fmt::format("{} has no `{}`", name_of(chunk), member));
  };
  const Stage& stage = plan_.chunks[chunk];
  require(bool{stage.forward}, "forward");
  require(!plan_.order.has_backward || stage.backward, "backward");
  require(!plan_.order.has_backward || !is_last(chunk) || stage.loss, "loss");
  require(is_first(chunk) || stage.input_shape, "input_shape");
  require(is_last(chunk) || stage.output_shape, "output_shape");
}

StageRunner::BatchState& StageRunner::state_of(int chunk, int round) {
  const auto [entry, is_new] = in_flight_.try_emplace({chunk, round});
  BatchState& state = entry->second;
  if (!is_new) return state;
  state.chunk = chunk;
  state.batch.index = plan_.micro_batches[round];
  // The shapes differ so that a queued stage and one that is not get a MismatchError.
  state.samples = plan_.samples.slice(round, round + 1)
                      .reshape(plan_.queued ? Shape{} : Shape{1})
                      .named(plan_.queued ? "queued samples" : "samples");
  if (const auto& input_shape = plan_.chunks[chunk].input_shape)
    state.batch.input = zeros(state, input_shape(state.batch.index));
  return state;
}

Tensor StageRunner::zeros(BatchState& state, const Shape& shape) {
  const DType dtype = plan_.chunks[state.chunk].dtype;
  return state.allocations
      .emplace_back(pool_.zeros(shape, dtype, device_of(state.chunk), call_.site))
      .tensor;
}

CommHandle StageRunner::send(const ProcessGroup& group, const Tensor& tensor, int to) const {
  return launch_if_queued(group, group.isend(tensor, to, call_.site), call_.site);
}

CommHandle StageRunner::receive(const ProcessGroup& group, const Tensor& tensor, int from) const {
  return launch_if_queued(group, group.irecv(tensor, from, call_.site), call_.site);
}

void StageRunner::copy_to_next_chunk(const BatchState& state, int round) {
  const Tensor& output = state.batch.output;
  const Tensor& input = state_of(state.chunk + 1, round).batch.input;
  if (input.shape() != output.shape() || input.dtype() != output.dtype()) {
    call_.refuse(fmt::format("the output of chunk {} is {}, but the input of chunk {} is {}",
                             state.chunk, detail::tensor_text(output), state.chunk + 1,
                             detail::tensor_text(input)));
  }
  input.copy_from(output, call_.site);
}

void StageRunner::retire(int chunk, int round) {
  wait_for_retired();
  retired_ = std::move(in_flight_.extract({chunk, round}).mapped());
}

void StageRunner::wait_for_retired() {
  if (!retired_) return;
  const Stream stream = Stream::current(device_of(retired_->chunk));
  retired_->output_send.wait(stream, call_.site);
  retired_->gradient_send.wait(stream, call_.site);
  retired_->samples_send.wait(Stream::current(retired_->samples.device()), call_.site);
  for (const BufferPool::Allocation& allocation : retired_->allocations)
    detail::check_local_write(allocation.tensor, call_.name, call_.site);
  retired_.reset();
}

}  // namespace rankwise::train
