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

#include "parameters/trainable.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/scope_exit.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "step/gradient_sync.hpp"
#include "util/capture.hpp"

namespace rankwise::detail {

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
    const ScopedValue in_model(*outer->in_model_, false);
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

// Two steps that run one after the other may belong to two models, so their counts cannot simply be
// made equal. A call that could carry tokens out of the smaller group, but not out of the larger,
// is the sign of experts. Each step is compared with one step of the other object.
void GradientSync::require_same_count(GradientSync& other) {
  if (!other.last_step_.samples || !other.last_step_.compared.insert(this).second) return;
  last_step_.compared.insert(&other);
  const GradientSync& small = group_.size() < other.group_.size() ? *this : other;
  const GradientSync& large = &small == this ? other : *this;
  if (!small.may_serve(large)) return;
  std::optional<CallSite> exchange =
      small.last_step_.exchanges.find(small.members_, large.members_, true);
  if (!exchange) exchange = large.last_step_.exchanges.find(small.members_, large.members_, false);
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
