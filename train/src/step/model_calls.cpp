// Implements the functions of GradientSync that watch the calls which the program itself makes
// during a step, such as the alltoalls of a mixture of experts.

#include <fmt/format.h>

#include <algorithm>

#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/scope_exit.hpp"
#include "step/gradient_sync.hpp"

namespace rankwise::detail {

void GradientSync::before_calls(std::span<const Operation> batch, bool host_only) {
  for (const Operation& call : batch) {
    if (tied_ && !step_) {
      tied_->prevent_second_sum(call);
      tied_->note_call(call, host_only);
    }
    if (!host_only)
      exchanges_.note(call, *in_model_, !has_stepped_, [this] { return is_library_call(); });
  }
  const auto call = std::ranges::find(batch, false, &Operation::is_transfer);
  if (!*in_model_ || is_experts() || call == batch.end()) return;
  const train::ModelGroup& group = step_->idle_check.group_of(*call);
  if (group.shared.size() == 1) return;

  const ScopedValue in_model(*in_model_, false);
  for (GradientSync* part : parts()) part->before_model_collective(group, *call);
  step_->idle_check.before_collective(*call, pass().round);
}

bool GradientSync::is_library_call() const {
  return std::ranges::any_of(all_on_rank(group_), [](const std::shared_ptr<GradientSync>& sync) {
    return (sync->step_ && !*sync->in_model_) || sync->gathers_outside_step_;
  });
}

void GradientSync::require_one_context(const HelperCall& call) {
  for (const std::shared_ptr<GradientSync>& sync : all_on_rank(call.group)) {
    const int size = sync->options_.context_size;
    if (!*sync->in_model_ || size == 1) continue;
    for (const int rank : global_ranks(call.group)) {
      const std::optional<int> member = sync->members_.find(rank);
      if (!member || *member / size == sync->group_.rank() / size) continue;
      call.refuse(fmt::format(
          "its group has rank {}, to which {} at {} gives other micro-batches\n"
          "hint: each run of context_size ({}) consecutive members shares its micro-batches, so "
          "the context's axis must come after the other joined axes in the mesh",
          rank, sync->step_name(), sync->step_->call.location(), size));
    }
  }
}

}  // namespace rankwise::detail
