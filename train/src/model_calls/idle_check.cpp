// Implements IdleCheck. Its reports are transfers on the host, in a group of their own.

#include "model_calls/idle_check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/operation/signature.hpp"

namespace rankwise::train {

IdleCheck::IdleCheck(detail::HelperCall step, const AssignmentOptions& options,
                     const MemberSet& members)
    : step_(std::move(step)), options_(options), members_(&members) {}

const ModelGroup& IdleCheck::group_of(const Operation& collective) {
  const auto [entry, is_new] = groups_.try_emplace(collective.group->id);
  ModelGroup& result = entry->second;
  if (!is_new) return result;

  std::map<int, int> counts;  // Of micro-batches, by world rank.
  for (const int rank : *collective.group->members) {
    if (const std::optional<int> member = members_->find(rank))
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

void IdleCheck::before_collective(const Operation& collective, int round) {
  const ModelGroup& group = group_of(collective);
  if (own_rank() == group.least_busy) {
    if (!group.reported_idle) send_report(group, false);
  } else if (is_busier(group) && (group.fewest_micro_batches == 0 || receive_report(group))) {
    refuse(collective, group, round);
  }
}

void IdleCheck::report_idle() {
  for (auto& [id, group] : groups_) {
    if (own_rank() == group.least_busy && !std::exchange(group.reported_idle, true))
      send_report(group, true);
  }
}

void IdleCheck::finish() {
  for (const auto& [id, group] : groups_) {
    if (is_busier(group)) receive_report(group);
  }
  for (CommHandle& report : reports_) report.wait(step_.site);
}

bool IdleCheck::is_busier(const ModelGroup& group) const {
  return std::ranges::binary_search(group.busier, own_rank());
}

ProcessGroup IdleCheck::reports_of(const ModelGroup& group) const {
  return detail::host_only(
      detail::internal_group(step_.group, "idle members", group.shared, "idle members"));
}

void IdleCheck::send_report(const ModelGroup& group, bool idle) {
  if (group.busier.empty()) return;
  const ProcessGroup reports = reports_of(group);
  for (const int rank : group.busier) {
    reports_.push_back(
        reports.isend(Tensor::full({}, idle), reports.group_rank(rank).value(), step_.site));
  }
}

bool IdleCheck::receive_report(const ModelGroup& group) const {
  const ProcessGroup reports = reports_of(group);
  const Tensor idle = Tensor::zeros({}, DType::Bool);
  reports.recv(idle, reports.group_rank(group.least_busy).value(), step_.site);
  return idle.values<bool>().front();
}

void IdleCheck::refuse(const Operation& collective, const ModelGroup& group, int round) const {
  const int rank = own_rank();
  throw UsageError(
      fmt::format(
          "{} at {} on rank {}: it needs rank {}, which is idle. {} at {} shares {} "
          "micro-batches unevenly among {} members: rank {} is in its micro-batch number {}, but "
          "rank {} has only {}, and an idle member gets no callback\n"
          "hint: a model that makes collectives needs as many micro-batches on every member. Make "
          "micro_batches a multiple of {}{}, and return 0 samples for those that are empty",
          detail::name_of(collective.kind), detail::location_of(collective.site), rank,
          group.least_busy, step_.name, step_.location(), options_.total_micro_batches(),
          options_.contexts(), rank, round + 1, group.least_busy, group.fewest_micro_batches,
          options_.contexts(),
          options_.tree_order ? " (with tree_order, that times a power of two; any shard_size must "
                                "be a power of two as well)"
                              : ""),
      {std::min(rank, group.least_busy), std::max(rank, group.least_busy)});
}

}  // namespace rankwise::train
