// Implements Pipeline, which checks its schedule and runs it with a StageRunner.

#include "rankwise/train/pipeline.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "pipeline/stage_order.hpp"
#include "pipeline/stage_runner.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/util/splitmix.hpp"
#include "step/gradient_sync.hpp"
#include "util/capture.hpp"
#include "util/queued_launches.hpp"

namespace rankwise::train {
namespace {

/// Returns a short text by which the members compare their schedules.
std::string summary_of(const Schedule& schedule, int micro_batches) {
  std::uint64_t hash = 0;
  for (const std::vector<Action>& actions : schedule) {
    for (const Action& action : actions) {
      hash = detail::splitmix64(hash + 2 * static_cast<std::uint64_t>(action.chunk) +
                                (is_forward(action) ? 1 : 2));
    }
  }
  return fmt::format("{} micro-batches, in the order with hash {:016x}", micro_batches, hash);
}

}  // namespace

Pipeline::Pipeline(ProcessGroup group, const Schedule& schedule, CallSite site)
    : group_(std::move(group)),
      pool_(std::make_shared<BufferPool>()),
      counts_pool_(std::make_shared<BufferPool>()) {
  const detail::HelperCall call("Pipeline", group_, std::move(site));
  order_ = std::make_shared<detail::StageOrder>(order_stage(schedule, call));
  detail::require_same_text(call, summary_of(schedule, order_->micro_batches), "the schedule",
                            "all stages must give the same schedule");
  // The stages' own transfers could be matched with the pipeline's, if they shared a group.
  group_ = detail::internal_group(group_, "pipeline", detail::global_ranks(group_), group_.name());
}

std::int64_t Pipeline::compute_gradients(Replicas& replicas, const Stage& stage, CallSite site) {
  return read_samples(step(replicas, {&stage, 1}, false, site), site);
}

std::int64_t Pipeline::compute_gradients(Replicas& replicas, const std::vector<Stage>& chunks,
                                         CallSite site) {
  return read_samples(step(replicas, chunks, false, site), site);
}

Tensor Pipeline::queue_gradients(Replicas& replicas, const Stage& stage, CallSite site) {
  return step(replicas, {&stage, 1}, true, std::move(site));
}

Tensor Pipeline::queue_gradients(Replicas& replicas, const std::vector<Stage>& chunks,
                                 CallSite site) {
  return step(replicas, chunks, true, std::move(site));
}

std::int64_t Pipeline::run(const Stage& stage, CallSite site) {
  return read_samples(run_passes({&stage, 1}, false, site), site);
}

std::int64_t Pipeline::run(const std::vector<Stage>& chunks, CallSite site) {
  return read_samples(run_passes(chunks, false, site), site);
}

Tensor Pipeline::queue_run(const Stage& stage, CallSite site) {
  return run_passes({&stage, 1}, true, std::move(site));
}

Tensor Pipeline::queue_run(const std::vector<Stage>& chunks, CallSite site) {
  return run_passes(chunks, true, std::move(site));
}

Tensor Pipeline::step(Replicas& replicas, std::span<const Stage> chunks, bool queued,
                      CallSite site) {
  const detail::HelperCall call(step_name(queued), group_, std::move(site));
  const int forwards = order_->micro_batches;
  if (forwards != replicas.rounds() || !order_->has_backward) {
    call.refuse(fmt::format(
        "the schedule has {} forward and {} backward passes{}, but the replicas' rounds() are {}",
        forwards, order_->has_backward ? forwards : 0, order_->chunks > 1 ? " in each chunk" : "",
        replicas.rounds()));
  }
  std::vector<StepPass> passes;
  passes.reserve(order_->actions.size());
  for (const Action& action : order_->actions)
    passes.push_back({action.micro_batch, is_forward(action), !is_forward(action), action.chunk});
  std::vector<ChunkNames> names;
  names.reserve(chunks.size());
  for (const Stage& chunk : chunks) names.push_back({chunk.parameters, chunk.forward_gradients});

  detail::GradientSync& sync = replicas.sync();
  const BufferPool::Allocation samples =
      counts_pool_->acquire({forwards}, DType::Int64, sync.counts_device(queued), call.site);
  const StepScope scope(group_, queued, !has_queued_);
  StageRunner runner(group_, call, *pool_,
                     {*order_, chunks, sync.assignment().micro_batches, samples.tensor, queued});
  const auto run_pass = [&](const StepPass& /*pass*/) { return runner.run_next(); };
  Tensor total = sync.run({passes, queued, group_, names}, run_pass, call.site);
  runner.finish();
  has_queued_ |= queued;
  return total;
}

Tensor Pipeline::run_passes(std::span<const Stage> chunks, bool queued, CallSite site) {
  const detail::HelperCall call(queued ? "Pipeline::queue_run" : "Pipeline::run", group_,
                                std::move(site));
  if (!queued && is_capturing(group_.device()))
    call.refuse("it counts on the host, so a CUDA graph cannot hold it; call queue_run instead");
  const Device device = queued && !chunks.empty()
                            ? counts_device_for(chunks.back().device.value_or(group_.device()))
                            : Device::cpu();
  if (queued && (queued_total_.numel() == 0 || queued_total_.device() != device))
    queued_total_ = Tensor::zeros({}, DType::Int64, device, call.site);
  Tensor total = queued ? queued_total_ : Tensor::zeros({}, DType::Int64);
  std::vector<int> micro_batches(order_->micro_batches);
  std::iota(micro_batches.begin(), micro_batches.end(), 0);
  const BufferPool::Allocation samples =
      counts_pool_->zeros({micro_batches.size()}, DType::Int64, device, call.site);

  const StepScope scope(group_, queued, !has_queued_);
  StageRunner runner(group_, call, *pool_,
                     {*order_, chunks, std::move(micro_batches), samples.tensor, queued});
  for (std::size_t i = 0; i < order_->actions.size(); ++i) runner.run_next();
  runner.finish();
  has_queued_ |= queued;
  if (samples.tensor.numel() > 0) fold(samples.tensor.unbind(), total, ReduceOp::Sum, call.site);
  return total;
}

std::size_t Pipeline::bytes() const { return pool_->bytes(); }

}  // namespace rankwise::train
