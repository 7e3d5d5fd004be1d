// Implements the functions of GradientSync that relate the steps of several objects on one rank.
//
// Experts are replicated over fewer ranks than the dense layers, but their gradients come from the
// samples of all ranks. add_experts() says so, and these functions serve a program that does not
// call it. Where one step runs within the callback of another, and one's group is a part of the
// other's, both divide by the larger group's count of samples. If the inner step has the smaller
// group, it leaves its sums undivided until the outer step ends.

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "data_parallel/gradient_sync.hpp"
#include "parameters/trainable.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "util/capture.hpp"
#include "util/scope_exit.hpp"

namespace rankwise::detail {
namespace {

bool is_plain_reduction(const Operation& call) {
  return call.kind == CallKind::AllReduce || call.kind == CallKind::Reduce;
}

/// Returns whether a collective hands on a member's floats, and more of them than a metric has.
bool hands_on_activations(const Operation& call) {
  return !is_plain_reduction(call) && is_float(call.tensor().dtype()) && call.tensor().numel() > 1;
}

/// Returns whether a collective has room for tokens at all.
bool has_room_for_tokens(const Operation& call) {
  const std::int64_t elements = std::max(call.in.numel(), call.out.numel());
  return is_plain_reduction(call) ? elements >= call.group->size() : elements > 1;
}

}  // namespace

std::vector<std::shared_ptr<GradientSync>> GradientSync::all_on_rank(const ProcessGroup& any) {
  std::vector<std::shared_ptr<GradientSync>> all;
  for (const std::shared_ptr<CallObserver>& observer : call_observers(any)) {
    if (auto sync = std::dynamic_pointer_cast<GradientSync>(observer))
      all.push_back(std::move(sync));
  }
  return all;
}

void GradientSync::enter_outer_steps() {
  for (const std::shared_ptr<GradientSync>& outer : all_on_rank(group_)) {
    if (outer.get() == this || outer == experts_ || !outer->step_) continue;
    step_->outer.push_back(outer);
    ++outer->step_->inner_steps;
    const train::ScopedValue in_model(*outer->in_model_, false);
    outer->before_inner_step();
  }
}

bool GradientSync::may_serve(const GradientSync& dense) const {
  return !separate_model_ && !dense.separate_model_ && dense.members_.exceeds(members_);
}

GradientSync* GradientSync::larger_outer_step() const {
  GradientSync* largest = nullptr;
  for (const std::shared_ptr<GradientSync>& outer : step_->outer) {
    if (outer->is_experts()) continue;
    if ((largest == nullptr ? this : largest)->may_serve(*outer)) largest = outer.get();
  }
  return largest;
}

bool GradientSync::is_unfinished() const {
  const GradientSync* outer = larger_outer_step();
  return outer != nullptr && std::ranges::count(outer->step_->unfinished, shared_from_this()) > 0;
}

void GradientSync::save_unfinished_sums() {
  for (std::size_t i = saved_sums_.size(); i < sums_.size(); ++i) {
    saved_sums_.push_back(Tensor::zeros(sums_[i].shape(), accumulator_of(sums_[i].dtype()),
                                        sums_[i].device(), site()));
  }
  for (std::size_t i = 0; i < sums_.size(); ++i) convert(sums_[i], saved_sums_[i], site());
  step_->saved_uses =
      scratch_.acquire({model_.size()}, DType::Int64, counts_device(queued()), site());
  step_->saved_uses.tensor.copy_from(counts_->uses(), site());
}

void GradientSync::add_unfinished_sums() {
  for (std::size_t i = 0; i < sums_.size(); ++i) {
    const Tensor& saved = saved_sums_[i];
    BufferPool::Allocation wide{sums_[i]};
    if (sums_[i].dtype() != saved.dtype())
      wide = scratch_.acquire(saved.shape(), saved.dtype(), saved.device(), site());
    convert(sums_[i], wide.tensor, site());
    fold(std::array{saved, wide.tensor}, saved, ReduceOp::Sum, site());
    convert(saved, sums_[i], site());
  }
  const Tensor uses = counts_->uses();
  fold(std::array{step_->saved_uses.tensor, uses}, uses, ReduceOp::Sum, site());
}

void GradientSync::finish_with_other_steps() {
  has_stepped_ = true;
  last_step_ = {std::nullopt, site(), std::exchange(exchanges_, {})};
  if (GradientSync* outer = larger_outer_step()) {
    if (!is_unfinished()) outer->step_->unfinished.push_back(shared_from_this());
    for (const train::Parameter& parameter : all_parameters_) {
      if (!train::is_frozen(parameter)) statuses_->set(parameter, {.unfinished = true});
    }
    return;
  }

  const Tensor samples = counts_->samples();
  if (!step_->larger_counts.empty()) {
    take_larger_count();
  } else if (step_->outer.empty()) {
    last_step_.samples = samples;
    for (const std::shared_ptr<GradientSync>& other : all_on_rank(group_))
      require_same_count(*other);
  }
  for (const std::shared_ptr<GradientSync>& outer : step_->outer) {
    if (outer->may_serve(*this)) give_count_to(*outer);
  }
  for (const std::shared_ptr<GradientSync>& inner : step_->unfinished)
    inner->finish_gradients(samples, step_->call);
  finish_gradients(samples, step_->call);
}

void GradientSync::give_count_to(GradientSync& outer) const {
  const Device device = outer.counts_->device();
  const auto [entry, is_new] = outer.step_->larger_counts.try_emplace(this);
  if (is_new) entry->second = outer.scratch_.zeros({}, DType::Int64, device, site());
  const Tensor& count = entry->second.tensor;
  fold(std::array{count,
                  train::scalar_on(device, counts_->samples(), train::kAssumedSamples, site())},
       count, ReduceOp::Sum, site());
}

void GradientSync::take_larger_count() {
  std::vector<Tensor> counts;
  for (const auto& [inner, count] : step_->larger_counts) counts.push_back(count.tensor);
  fold(counts, counts_->samples(), ReduceOp::Max, site());
}

void GradientSync::note_exchange(const Operation& call) {
  if (call.is_transfer()) {
    if (*in_model_) exchanges_.peers.try_emplace(call.group->global_rank(call.peer), call.site);
    return;
  }
  // An allgather between later steps is taken for logging. Tokens would have come before the first.
  const bool watched = *in_model_ || (!has_stepped_ && call.kind == CallKind::AllGather);
  const bool is_common =
      call.kind != CallKind::AllToAll && !(watched && hands_on_activations(call));
  if (is_common && !(*in_model_ && has_room_for_tokens(call))) return;

  const Members& members = call.group->members;
  const auto is_known = [&](const Exchange& known) {
    return known.is_common == is_common && (known.members == members || *known.members == *members);
  };
  const auto makes_the_call = [](const std::shared_ptr<GradientSync>& sync) {
    return (sync->step_ && !*sync->in_model_) || sync->gathers_outside_step_;
  };
  if (std::ranges::none_of(exchanges_.collectives, is_known) &&
      std::ranges::none_of(all_on_rank(group_), makes_the_call)) {
    exchanges_.collectives.push_back({members, call.site, is_common});
  }
}

std::optional<CallSite> GradientSync::exchange_with(const GradientSync& dense) const {
  const auto leaves_group = [&](std::span<const int> ranks) {
    return dense.members_.contains(ranks) && !members_.contains(ranks);
  };
  for (const GradientSync* sync : {this, &dense}) {
    for (const Exchange& exchange : sync->last_step_.exchanges.collectives) {
      if ((sync == this || !exchange.is_common) && leaves_group(*exchange.members))
        return exchange.site;
    }
    for (const auto& [peer, at] : sync->last_step_.exchanges.peers) {
      if (leaves_group(std::array{peer})) return at;
    }
  }
  return std::nullopt;
}

// Two steps that run one after the other may belong to two models, so their counts cannot simply be
// made equal. A call that could carry tokens out of the smaller group, but not out of the larger,
// is the sign of experts. Each step is compared with one step of the other object.
void GradientSync::require_same_count(GradientSync& other) {
  if (!other.last_step_.samples || !other.last_step_.compared.insert(this).second) return;
  last_step_.compared.insert(&other);
  const GradientSync& small = group_.size() < other.group_.size() ? *this : other;
  const GradientSync& large = &small == this ? other : *this;
  if (!small.may_serve(large)) return;
  const std::optional<CallSite> exchange = small.exchange_with(large);
  if (!exchange) return;
  if (train::is_capturing(group_.device())) {
    step_->call.refuse(fmt::format(
        "the host must compare its count of samples with that of the step at {}, so a CUDA graph "
        "cannot hold it\nhint: give the experts to the dense object by add_experts, or set "
        "separate_model",
        location_of(other.last_step_.site)));
  }
  const Tensor& small_samples = small.last_step_.samples.value();
  const Tensor& large_samples = large.last_step_.samples.value();
  const std::int64_t small_count = train::read_samples(small_samples, site());
  const std::int64_t large_count = train::read_samples(large_samples, site());
  const bool known = has_values(small_samples.device()) && has_values(large_samples.device());
  if (small_count == large_count || !known) return;
  step_->call.refuse(fmt::format(
      "the step at {} divides by its {} samples on {} members, and the step at {} by its {} on {}. "
      "But the call at {} brings the smaller group's experts the samples of the larger group, so "
      "their count is wrong\n"
      "hint: give the experts to the dense object by add_experts, and both divide by the larger "
      "group's count. If the two train separate models, set separate_model",
      location_of(small.last_step_.site), small_count, small.group_.size(),
      location_of(large.last_step_.site), large_count, large.group_.size(),
      location_of(*exchange)));
}

}  // namespace rankwise::detail
