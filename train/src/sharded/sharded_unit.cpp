// Implements ShardedUnit. The allgathers and reduce-scatters run in place: a member's shard is a
// slice of the unsharded buffer.

#include "sharded/sharded_unit.hpp"

#include <fmt/format.h>

#include "optimizers/updates.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "util/elementwise.hpp"
#include "util/queued_launches.hpp"

namespace rankwise::train {

ShardedUnit::ShardedUnit(std::size_t index, Unit unit, ShardResources& resources,
                         const CallSite& site)
    : index_(index), unit_(std::move(unit)), resources_(&resources) {
  for (const FlatParameter& flat : flatten(unit_, resources.shard_group.size())) {
    const DType dtype = flat.frozen ? flat.dtype : detail::accumulator_of(flat.dtype);
    FlatShard& shard = shards_.emplace_back(
        FlatShard{flat, Tensor::zeros({flat.shard_numel}, dtype, resources.device, site)});
    if (flat.frozen) continue;
    const Tensor sum = resources.sums.zeros(
        resources.reduces_each_round ? Shape{flat.shard_numel} : whole_shape(flat), dtype,
        resources.device, site);
    shard.gradient = resources.reduces_each_round ? sum : local_shard(sum);
    shard.accumulator.emplace(sum, resources.rounds, resources.tree_order, site);
  }
  for (std::size_t i = 0; i < unit_.parameters.size(); ++i)
    used_.push_back(std::make_shared<bool>(true));
}

// Collectives compare the names of their tensors. Units may share a name, so the label includes the
// unit's index, and whether it is the experts', to tell their shards apart.
std::string ShardedUnit::label(std::string_view what) const {
  return detail::shorten(
      fmt::format("{} of {}unit {} ({})", what, resources_->of_experts ? "the experts' " : "",
                  index_, unit_.name),
      Tensor::kMaxNameBytes / 2);
}

CommHandle ShardedUnit::in_flight(CommHandle call, const CallSite& site) const {
  if (!resources_->launches_at_once) return call;
  return launch_if_queued(resources_->shard_group, std::move(call), site);
}

Shape ShardedUnit::whole_shape(const FlatParameter& flat) const {
  return {flat.shard_numel * resources_->shard_group.size()};
}

Tensor ShardedUnit::local_shard(const Tensor& whole) const {
  const std::int64_t shard_numel = whole.numel() / resources_->shard_group.size();
  return whole.slice(shard_numel * resources_->shard_group.rank(),
                     shard_numel * (resources_->shard_group.rank() + 1));
}

Parameters ShardedUnit::local_parameters() const {
  Parameters local;
  for (const FlatShard& shard : shards_) {
    const std::int64_t start = shard.flat.shard_numel * resources_->shard_group.rank();
    for (const FlatParameter::Range& range : shard.flat.ranges) {
      const std::int64_t begin = std::max(range.begin, start) - start;
      const std::int64_t end = std::min(range.end - start, shard.flat.shard_numel);
      if (begin >= end) continue;
      const Declaration& declaration = unit_.parameters[range.parameter];
      Part part = part_of(declaration);
      part.first += start + begin - range.begin;
      if (part.first >= numel_of(part.block)) continue;  // The range is all padding.
      local.push_back({declaration.name, shard.master.slice(begin, end),
                       shard.flat.frozen ? Tensor() : shard.gradient.slice(begin, end),
                       std::move(part), used_[range.parameter]});
    }
  }
  return local;
}

void ShardedUnit::check_masters(std::string_view what, const CallSite& site) const {
  for (const FlatShard& shard : shards_) detail::check_local_read(shard.master, what, site);
}

std::size_t ShardedUnit::bytes() const {
  std::size_t total = 0;
  for (const FlatShard& shard : shards_) {
    total += shard.master.bytes();
    if (shard.accumulator) total += shard.accumulator->sum().bytes() + shard.accumulator->bytes();
  }
  return total;
}

void ShardedUnit::initialize(const ShardedDataParallel::Use& fill, const ProcessGroup& all,
                             const CallSite& site) {
  for (FlatShard& shard : shards_) {
    shard.step.values = resources_->weights.zeros(whole_shape(shard.flat), shard.flat.dtype,
                                                  resources_->device, site);
  }
  fill(whole(std::nullopt, site));
  for (FlatShard& shard : shards_) {
    const Tensor values = shard.step.values->tensor.named(label("values"));
    all.broadcast(values, 0, site);
    convert(local_shard(values), shard.master, site);
  }
  free_values(site);
}

void ShardedUnit::gather(const CallSite& site) {
  for (FlatShard& shard : shards_) {
    StepState& step = shard.step;
    if (step.values) continue;
    step.values = resources_->weights.acquire(whole_shape(shard.flat), shard.flat.dtype,
                                              resources_->device, site);
    const Tensor values = step.values->tensor.named(label("values"));
    convert(shard.master, local_shard(values), site);
    if (resources_->shard_group.size() == 1) continue;
    step.allgather =
        in_flight(resources_->shard_group.iallgather(local_shard(values), values, site), site);
  }
}

void ShardedUnit::wait_for_values(const CallSite& site) {
  for (FlatShard& shard : shards_) {
    shard.step.allgather.wait(Stream::current(resources_->device), site);
    shard.step.allgather = {};
  }
}

void ShardedUnit::free_values(const CallSite& site) {
  wait_for_values(site);
  for (FlatShard& shard : shards_) {
    if (shard.step.values)
      detail::check_local_write(shard.step.values->tensor, "ShardedDataParallel", site);
    shard.step.values.reset();
  }
}

bool ShardedUnit::lends_sum(const FlatShard& shard) const {
  return resources_->accumulates_in_place
             ? !resources_->reduces_each_round
             : has_single_term() && shard.flat.dtype == shard.master.dtype();
}

const Tensor& ShardedUnit::gradients_of(FlatShard& shard, int round, const CallSite& site) {
  if (lends_sum(shard)) {
    if (!std::exchange(shard.step.has_lent_sum, true))
      detail::clear(shard.accumulator->sum(), site);
    return shard.accumulator->sum();
  }
  const auto [entry, is_new] = shard.step.gradients.try_emplace(round);
  if (is_new) {
    const DType dtype = resources_->accumulates_in_place ? shard.master.dtype() : shard.flat.dtype;
    entry->second =
        (dtype == shard.master.dtype() ? resources_->wide_gradients : resources_->gradients)
            .zeros(whole_shape(shard.flat), dtype, resources_->device, site);
  }
  return entry->second.tensor;
}

BufferPool::Allocation ShardedUnit::take_term(FlatShard& shard, int round, bool idle,
                                              const CallSite& site) {
  detail::check_local_write(gradients_of(shard, round, site), "compute_gradients", site);
  BufferPool::Allocation term{shard.accumulator->sum()};
  if (!lends_sum(shard)) term = std::move(shard.step.gradients.extract(round).mapped());
  if (term.tensor.dtype() != shard.master.dtype()) {
    const Tensor narrow = term.tensor;
    term = has_single_term() ? BufferPool::Allocation{shard.accumulator->sum()}
                             : resources_->wide_gradients.acquire(
                                   narrow.shape(), shard.master.dtype(), resources_->device, site);
    convert(narrow, term.tensor, site);
  }
  // A member that is idle in a later round has the terms of its earlier ones in a lent sum.
  if (idle && (round == 0 || !lends_sum(shard)))
    for_each_element(MinusZero(), "fill with -0", term.tensor, site);
  return term;
}

Parameters ShardedUnit::whole(std::optional<int> round, const CallSite& site) {
  Parameters all(unit_.parameters.size(), Parameter{.used = nullptr});
  for (FlatShard& shard : shards_) {
    for (const FlatParameter::Range& range : shard.flat.ranges) {
      const Declaration& declaration = unit_.parameters[range.parameter];
      const auto view = [&](const Tensor& flat) {
        return flat.slice(range.begin, range.end).reshape(declaration.shape);
      };
      all[range.parameter] = {
          declaration.name, view(shard.step.values->tensor),
          round && !shard.flat.frozen ? view(gradients_of(shard, *round, site)) : Tensor(),
          declaration.part, used_[range.parameter]};
    }
  }
  return all;
}

std::vector<Tensor> ShardedUnit::start_reduction(int round, bool idle, const CallSite& site) {
  std::vector<Tensor> started;
  for (FlatShard& shard : shards_) {
    if (shard.flat.frozen) continue;
    StepState& step = shard.step;
    BufferPool::Allocation term = take_term(shard, round, idle, site);
    Tensor sum = shard.accumulator->sum();
    if (resources_->reduces_each_round) {
      sum = term.tensor;
      step.reduce_input = std::move(term);
    } else {
      if (!lends_sum(shard)) shard.accumulator->add(term.tensor, round, site);
      if (round < resources_->rounds - 1) continue;
    }
    reducing_round_ = round;
    step.sent = resources_->to_shards.compress(sum.named(label("gradients")), site);
    const Tensor& sent = started.emplace_back(step.sent.tensor);
    if (resources_->shard_group.size() == 1) continue;
    step.reduction = in_flight(
        resources_->shard_group.ireduce_scatter(sent, local_shard(sent), ReduceOp::Sum, site),
        site);
  }
  return started;
}

void ShardedUnit::finish_reduction(const CallSite& site) {
  const std::optional<int> round = std::exchange(reducing_round_, std::nullopt);
  if (!round) return;
  for (FlatShard& shard : shards_) {
    if (shard.flat.frozen) continue;
    StepState& step = shard.step;
    step.reduction.wait(Stream::current(resources_->device), site);
    step.reduction = {};
    const Tensor reduced =
        step.reduce_input ? local_shard(step.reduce_input->tensor) : shard.gradient;
    resources_->to_shards.decompress(local_shard(step.sent.tensor), reduced, site);
    if (step.reduce_input) shard.accumulator->add(reduced, *round, site);
    step.reduce_input.reset();
    step.sent = {};
    if (resources_->replicate_group && round == resources_->rounds - 1) {
      step.sent = resources_->to_replicas.compress(shard.gradient.named(label("gradients")), site);
      step.reduction = in_flight(
          resources_->replicate_group->iallreduce(step.sent.tensor, ReduceOp::Sum, site), site);
    }
  }
}

void ShardedUnit::wait_for_sums(const CallSite& site) {
  for (FlatShard& shard : shards_) {
    if (shard.flat.frozen) continue;
    shard.step.reduction.wait(Stream::current(resources_->device), site);
    resources_->to_replicas.decompress(shard.step.sent.tensor, shard.gradient, site);
  }
}

void ShardedUnit::append_sums(std::vector<Tensor>& sums) const {
  for (const FlatShard& shard : shards_) {
    if (!shard.flat.frozen) sums.push_back(shard.gradient);
  }
}

void ShardedUnit::release_buffers() noexcept {
  reducing_round_.reset();
  for (FlatShard& shard : shards_) std::exchange(shard.step, {});
}

}  // namespace rankwise::train
