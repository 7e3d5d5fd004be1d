// Implements snapshots.hpp.

#include "rankwise/detail/diagnosis/snapshots.hpp"

#include <algorithm>
#include <set>

#include "rankwise/detail/diagnosis/call_errors.hpp"

namespace rankwise::detail {
namespace {

/// Returns whether `rank` has made the call that matches `open`. An omitted series counts as made,
/// and so does any series of a group that the rank may have forgotten.
bool has_made(const RankSnapshots& snapshots, int rank, const OpenCall& open) {
  const auto found = snapshots.find(rank);
  if (found == snapshots.end()) return false;
  const RankSnapshot& snapshot = found->second;
  const Series series = series_of(open);
  if (const auto count = snapshot.made.find(series); count != snapshot.made.end()) {
    return count->second >= open.call.number;
  }
  if (snapshot.forgotten && snapshot.forgotten->first <= open.group_id &&
      open.group_id <= snapshot.forgotten->second &&
      !snapshot.made.contains(collectives_of(open.group_id))) {
    return true;
  }
  return snapshot.omitted && snapshot.omitted->first <= series &&
         series <= snapshot.omitted->second;
}

/// The members' open calls for each collective. The key is the group's id, its first member and the
/// call's number.
using Collectives =
    std::map<std::tuple<std::uint64_t, int, std::uint64_t>, std::vector<const OpenCall*>>;

Collectives::key_type collective_of(const OpenCall& open) {
  return {open.channel, open.members->front(), open.call.number};
}

Collectives open_collectives(const RankSnapshots& snapshots) {
  Collectives collectives;
  for (const auto& [rank, snapshot] : snapshots) {
    for (const OpenCall& open : snapshot.report.calls) {
      if (!open.call.is_transfer()) collectives[collective_of(open)].push_back(&open);
    }
  }
  return collectives;
}

std::size_t count_callers(const RankSnapshots& snapshots, const OpenCall& open) {
  return std::ranges::count_if(*open.members,
                               [&](int member) { return has_made(snapshots, member, open); });
}

}  // namespace

Reports reconcile(const RankSnapshots& snapshots) {
  // If one member has finished a collective, then all have called it, even if another member's
  // older snapshot does not show the call.
  std::set<Collectives::key_type> matched;
  for (const auto& [key, calls] : open_collectives(snapshots)) {
    const std::size_t callers = count_callers(snapshots, *calls.front());
    if (callers == calls.front()->members->size() || callers > calls.size()) matched.insert(key);
  }
  Reports reports;
  for (const auto& [rank, snapshot] : snapshots) {
    for (OpenCall& open : reports.emplace(rank, snapshot.report).first->second.calls) {
      if (open.call.is_transfer()
              ? needs_no_partner(open.call.kind) || has_made(snapshots, open.call.peer, open)
              : matched.contains(collective_of(open))) {
        open.held_by.emplace();
      }
    }
  }
  return reports;
}

std::optional<CollectiveMismatch> find_mismatch(const RankSnapshots& snapshots) {
  for (const auto& [key, opens] : open_collectives(snapshots)) {
    const std::vector<int>& members = *opens.front()->members;
    std::map<int, const Signature*> by_rank;
    for (const OpenCall* open : opens) by_rank[open->call.rank] = &open->call;
    // The calls are listed in the group's order, so that the error reads as on the simulator.
    std::vector<Signature> calls;
    for (const int member : members) {
      if (by_rank.contains(member)) calls.push_back(*by_rank[member]);
    }
    const auto differs = [&](const Signature& call) {
      return difference(calls.front(), call).has_value();
    };
    if (std::ranges::any_of(calls, differs))
      return CollectiveMismatch{mismatch_error(calls), calls.size() == members.size()};
  }
  return std::nullopt;
}

}  // namespace rankwise::detail
