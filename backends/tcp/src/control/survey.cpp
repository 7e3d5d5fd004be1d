// This file implements survey.hpp on top of the hang analysis in core. It adds what only a real
// backend knows: ranks that do not answer, GPUs that are behind, and bytes that have not arrived.

#include "control/survey.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/membership/generation.hpp"

namespace rankwise::tcp {
namespace {

std::string note_on_gpus(const std::vector<int>& behind) {
  if (behind.empty()) return "";
  return fmt::format("\nnote: on {}, the GPU has not reached the call; look at the work before it",
                     detail::name_ranks(behind));
}

}  // namespace

void Survey::add(int rank, const nlohmann::json& answer) {
  Status status = decoder_.decode(answer, rank);
  if (status.gpu_behind) gpus_behind_.insert(rank);
  snapshots_[rank] = std::move(status.snapshot);
  links_.add(rank, status.stalled);
}

std::vector<int> Survey::silent_ranks() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (!snapshots_.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

bool Survey::all_finished() const {
  return complete() && std::ranges::all_of(snapshots_, [](const auto& entry) {
           return entry.second.report.finished;
         });
}

std::optional<DeadlockError> Survey::deadlock() const {
  return detail::find_deadlock(detail::reconcile(snapshots_));
}

std::optional<detail::CollectiveMismatch> Survey::mismatch() const {
  return detail::find_mismatch(snapshots_);
}

std::exception_ptr Survey::blame_exits(const std::exception_ptr& cause) const {
  try {
    std::rethrow_exception(cause);
  } catch (const DeadlockError& error) {
    std::vector<int> exited;
    std::ranges::copy_if(error.ranks(), std::back_inserter(exited), [&](int rank) {
      return snapshots_.contains(rank) && snapshots_.at(rank).exited;
    });
    if (exited.empty()) return cause;
    return std::make_exception_ptr(detail::MembershipChange(
        fmt::format("rank {} was lost: its process exited while it was still needed\n{}",
                    exited.front(), error.what()),
        exited));
  } catch (...) {
    return cause;
  }
}

detail::SharedRanks Survey::blockers(const std::set<int>& participants) const {
  std::set<int> found = links_.blame(participants);
  for (const int rank : participants) {
    if (!snapshots_.contains(rank) || gpus_behind_.contains(rank)) found.insert(rank);
  }
  return std::vector(found.begin(), found.end());
}

TimeoutError Survey::timeout(int rank, const std::string& call) const {
  detail::Reports reports = detail::reconcile(snapshots_);
  for (int other = 0; other < size_; ++other)
    reports.try_emplace(other, detail::RankReport{.answers = false});

  // A rank that times out without waiting in any call does so on a call that its GPU is running.
  // That call is marked as awaited, so that the analysis starts from it.
  std::vector<detail::OpenCall>& own = reports[rank].calls;
  if (std::ranges::none_of(own, &detail::OpenCall::awaited)) {
    for (detail::OpenCall& open : own) open.awaited = call == detail::describe(open.call);
  }

  std::map<const std::vector<int>*, detail::SharedRanks> by_group;
  for (auto& [caller, report] : reports) {
    for (detail::OpenCall& open : report.calls) {
      if (!open.held_by || !open.awaited) continue;
      if (open.call.is_transfer()) {
        open.held_by = blockers({caller, open.call.peer});
        continue;
      }
      const auto [group, inserted] = by_group.try_emplace(open.members.get());
      if (inserted) group->second = blockers(std::set(open.members->begin(), open.members->end()));
      open.held_by = group->second;
    }
  }
  const TimeoutError error = detail::timeout_error(rank, call, reports);
  const std::string links = links_.note(std::set(error.ranks().begin(), error.ranks().end()));
  std::vector<int> behind;
  std::ranges::set_intersection(error.ranks(), gpus_behind_, std::back_inserter(behind));
  return TimeoutError(error.what() + links + note_on_gpus(behind), error.ranks());
}

TimeoutError Survey::shutdown_timeout(const std::vector<int>& silent) const {
  if (!silent.empty()) {
    detail::Reports reports;
    for (const int rank : silent) reports[rank].answers = false;
    return detail::unfinished_error(reports);
  }
  std::set<int> all;
  for (const auto& [rank, snapshot] : snapshots_) all.insert(rank);
  const std::set<int> ends = links_.blame(all);
  return TimeoutError(
      "timeout: all ranks have finished, but the world cannot end" + links_.note(ends),
      {ends.begin(), ends.end()});
}

}  // namespace rankwise::tcp
