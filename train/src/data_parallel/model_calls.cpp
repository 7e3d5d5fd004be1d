// Implements the functions of GradientSync that watch the calls which the program itself makes
// during a step, such as the alltoalls of a mixture of experts.
//
// Where the members of such a call have different numbers of micro-batches, it may wait for one
// that is idle. That is not certain, since a model may make up for the missing calls. So the member
// with the fewest micro-batches tells the others of each collective that it makes, and when it
// becomes idle. Where the micro-batches are shared evenly, nothing is sent.

#include <fmt/format.h>

#include <algorithm>

#include "data_parallel/gradient_sync.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/operation/signature.hpp"
#include "util/scope_exit.hpp"

namespace rankwise::detail {
namespace {

/// Words the error for a collective that would wait forever for a member that runs no callback.
UsageError idle_member_error(const Operation& call, const train::ModelGroup& group, int round,
                             const train::AssignmentOptions& options, const HelperCall& step) {
  const int rank = call.group->global_rank();
  const int contexts = options.contexts();
  return UsageError(
      fmt::format(
          "{} at {} on rank {}: it needs rank {}, which is idle. {} at {} shares {} "
          "micro-batches unevenly among {} members: rank {} is in its micro-batch number {}, but "
          "rank {} has only {}, and an idle member gets no callback\n"
          "hint: a model that makes collectives needs as many micro-batches on every member. Make "
          "micro_batches a multiple of {}{}, and return 0 samples for those that are empty",
          name_of(call.kind), location_of(call.site), rank, group.least_busy, step.name,
          step.location(), options.total_micro_batches(), contexts, rank, round + 1,
          group.least_busy, group.fewest_micro_batches, contexts,
          options.tree_order ? " (with tree_order, that times a power of two)" : ""),
      {std::min(rank, group.least_busy), std::max(rank, group.least_busy)});
}

ProcessGroup idle_report_group(const ProcessGroup& any, const train::ModelGroup& group) {
  return host_only(internal_group(any, "idle members", group.shared, "idle members"));
}

}  // namespace

void GradientSync::before_calls(std::span<const Operation> batch, bool host_only) {
  for (const Operation& call : batch) {
    if (tied_ && !step_) {
      tied_->prevent_second_sum(call);
      tied_->note_call(call, host_only);
    }
    if (!host_only) note_exchange(call);
  }
  const auto call = std::ranges::find(batch, false, &Operation::is_transfer);
  if (!*in_model_ || is_experts() || call == batch.end()) return;
  const train::ModelGroup& group = model_group(*call->group);
  if (group.shared.size() == 1) return;

  const train::ScopedValue in_model(*in_model_, false);
  for (GradientSync* part : parts()) part->before_model_collective(group, *call);
  if (!group.busier.empty()) require_no_idle_member(group, *call);
}

train::ModelGroup& GradientSync::model_group(const Group& group) {
  const auto [entry, is_new] = step_->model_groups.try_emplace(group.id);
  train::ModelGroup& result = entry->second;
  if (!is_new) return result;

  std::map<int, int> counts;  // Of micro-batches, by world rank.
  for (const int rank : *group.members) {
    if (const std::optional<int> member = members_.find(rank))
      counts[rank] = static_cast<int>(assign_micro_batches(options_, *member).micro_batches.size());
  }
  std::tie(result.least_busy, result.fewest_micro_batches) =
      *std::ranges::min_element(counts, {}, [](const auto& count) { return count.second; });
  for (const auto& [rank, count] : counts) {
    result.shared.push_back(rank);
    if (count > result.fewest_micro_batches) result.busier.push_back(rank);
  }
  return result;
}

void GradientSync::require_no_idle_member(const train::ModelGroup& group, const Operation& call) {
  if (call.group->global_rank() == group.least_busy) {
    if (!group.reported_idle) send_idle_report(group, false);
  } else if (std::ssize(assignment_.micro_batches) > group.fewest_micro_batches &&
             (group.fewest_micro_batches == 0 || receive_idle_report(group))) {
    throw idle_member_error(call, group, pass().round, options_, step_->call);
  }
}

void GradientSync::report_idle() {
  for (auto& [id, group] : step_->model_groups) {
    if (group.least_busy != group_.global_rank(group_.rank())) continue;
    if (!std::exchange(group.reported_idle, true)) send_idle_report(group, true);
  }
}

void GradientSync::finish_idle_reports() {
  for (const auto& [id, group] : step_->model_groups) {
    if (std::ssize(assignment_.micro_batches) > group.fewest_micro_batches)
      receive_idle_report(group);
  }
  for (CommHandle& report : step_->idle_reports) report.wait(site());
}

void GradientSync::send_idle_report(const train::ModelGroup& group, bool idle) {
  if (group.busier.empty()) return;
  const ProcessGroup reports = idle_report_group(group_, group);
  for (const int rank : group.busier) {
    step_->idle_reports.push_back(
        reports.isend(Tensor::full({}, idle), reports.group_rank(rank).value(), site()));
  }
}

bool GradientSync::receive_idle_report(const train::ModelGroup& group) const {
  const ProcessGroup reports = idle_report_group(group_, group);
  const Tensor idle = Tensor::zeros({}, DType::Bool);
  reports.recv(idle, reports.group_rank(group.least_busy).value(), site());
  return idle.values<bool>().front();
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
