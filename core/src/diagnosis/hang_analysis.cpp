// Words the errors for deadlocks and timeouts, and picks their hints. WaitGraph finds which ranks
// wait for which.

#include "rankwise/detail/diagnosis/hang_analysis.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "diagnosis/call_table.hpp"
#include "diagnosis/wait_graph.hpp"
#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/util/units.hpp"

namespace rankwise::detail {
namespace {

using Wait = WaitGraph::Wait;

/// If at most this many ranks delay a call, each caller's line leaves the caller itself out. With
/// more, all callers share one line.
constexpr std::size_t kFewRanks = 8;

constexpr std::string_view kSignalHint =
    "each wait needs one signal from that peer in that slot; signal first, and then wait";

std::string waiting_for(const std::vector<int>& ranks) {
  return ranks.empty() ? "(under way)" : fmt::format("(waiting for {})", format_ranks(ranks));
}

void add_last_call(CallTable& table, int rank, const RankReport& report) {
  if (!report.answers) {
    table.add_state(rank, "does not answer");
  } else if (report.last_call) {
    table.add_past(report.finished ? "finished after" : "silent since", *report.last_call);
  } else {
    table.add_state(rank, report.finished ? "finished" : "silent");
  }
}

/// Returns the ranks of the reports, and a table of what each did last.
std::pair<std::vector<int>, std::string> last_calls(const Reports& reports) {
  std::vector<int> ranks;
  CallTable table;
  for (const auto& [rank, report] : reports) {
    ranks.push_back(rank);
    add_last_call(table, rank, report);
  }
  return {ranks, table.text()};
}

std::string table_text(const WaitGraph& graph, const Reports& reports,
                       const std::vector<int>& blamed) {
  CallTable table;
  // A remark is formatted once for each group, and not once for each member.
  std::map<const std::vector<int>*, std::string> remarks;
  const auto shared_remark = [&](const std::vector<int>& ranks) {
    std::string& remark = remarks[&ranks];
    if (remark.empty()) remark = waiting_for(ranks);
    return remark;
  };
  for (const Wait& wait : graph.waits()) {
    const OpenCall& open = *wait.open;
    if (wait.reason == Wait::For::Members) {
      table.add(open.call, shared_remark(*wait.absent));
    } else if (wait.reason == Wait::For::Peer) {
      table.add(open.call, !open.awaited   ? "(not yet waited for)"
                           : open.blocking ? ""
                                           : "(started, and now waited for)");
    } else if (wait.reason == Wait::For::EarlierCall) {
      table.add(open.call, "(behind an earlier collective)");
    } else if (open.awaited && open.held_by && open.held_by->list().size() > kFewRanks) {
      table.add(open.call, shared_remark(open.held_by->list()));
    } else if (open.awaited) {
      std::vector<int> others = open.held_by.value_or(SharedRanks()).list();
      std::erase(others, open.call.rank);
      table.add(open.call, waiting_for(others));
    }
  }
  for (const int rank : blamed) {
    const auto found = reports.find(rank);
    if (found == reports.end() || std::ranges::any_of(found->second.calls, &OpenCall::awaited))
      continue;
    add_last_call(table, rank, found->second);
  }
  return table.text(blamed);
}

/// Describes the calls that wait for ranks that have finished.
struct OrphanedCalls {
  std::vector<int> finished;
  std::vector<int> waiting;
  bool collective = false;
  bool signal = false;
};

OrphanedCalls find_orphans(const WaitGraph& graph, const Reports& reports) {
  OrphanedCalls orphans;
  const auto add_finished = [&](const std::vector<int>& needed) {
    return 0 < std::ranges::count_if(needed, [&](int rank) {
             const auto found = reports.find(rank);
             const bool finished = found != reports.end() && found->second.finished;
             if (finished) orphans.finished.push_back(rank);
             return finished;
           });
  };
  std::map<const std::vector<int>*, bool> seen;
  const auto add_finished_once = [&](const std::vector<int>& needed) {
    const auto [entry, inserted] = seen.try_emplace(&needed);
    if (inserted) entry->second = add_finished(needed);
    return entry->second;
  };
  for (const Wait& wait : graph.waits()) {
    const OpenCall& open = *wait.open;
    bool orphaned = open.held_by && add_finished_once(open.held_by->list());
    if (wait.reason == Wait::For::Peer) orphaned = add_finished({open.call.peer});
    if (wait.reason == Wait::For::Members) orphaned = add_finished_once(*wait.absent);
    if (!orphaned) continue;
    orphans.waiting.push_back(open.call.rank);
    if (!open.call.is_transfer()) orphans.collective = true;
    if (open.call.kind == CallKind::WaitSignal) orphans.signal = true;
  }
  orphans.finished = sorted_set(std::move(orphans.finished));
  orphans.waiting = sorted_set(std::move(orphans.waiting));
  return orphans;
}

std::string orphans_headline(const OrphanedCalls& orphans) {
  return fmt::format("{} finished while {} still {} for {}", name_ranks(orphans.finished),
                     name_ranks(orphans.waiting), orphans.waiting.size() == 1 ? "waits" : "wait",
                     orphans.finished.size() == 1 ? "it" : "them");
}

std::string_view orphans_hint(const OrphanedCalls& orphans) {
  if (orphans.signal) return kSignalHint;
  return orphans.collective ? "every member must make every collective; look for an early return, "
                              "or a loop whose length differs by rank"
                            : "each send needs one receive, and each receive one send; look for an "
                              "early return, or a wrong peer";
}

using Cycle = std::vector<const OpenCall*>;

/// Spells out a cycle in the cases where the table may not show who waits for whom.
std::string cycle_text(const Cycle& cycle, std::size_t deadlocked_ranks) {
  constexpr std::size_t kShown = 8;
  if (cycle.size() <= 3 && deadlocked_ranks > kShown) {
    CallTable table;
    for (std::size_t i = 0; i < cycle.size(); ++i) {
      table.add(cycle[i]->call, waiting_for({cycle[(i + 1) % cycle.size()]->call.rank}));
    }
    return "\nthe shortest cycle found:" + table.text();
  }
  if (cycle.size() <= 2) return "";
  std::vector<std::string> steps;
  steps.reserve(cycle.size());
  for (const OpenCall* open : cycle) steps.push_back(std::to_string(open->call.rank));
  if (steps.size() > kShown) *steps.erase(steps.begin() + kShown / 2, steps.end() - 2) = "...";
  return fmt::format("\ncycle: rank {} -> {}", fmt::join(steps, " -> "), steps.front());
}

/// Returns whether a Python program made the call, so that a hint must not name the C++ interface.
/// Python gives code without a file a name such as "<stdin>".
bool is_from_python(const OpenCall& open) {
  const std::string_view file = open.call.file;
  return file.ends_with(".py") || file.starts_with('<');
}

std::string_view cycle_hint(const Cycle& cycle) {
  const auto count = [&](CallKind kind) {
    return static_cast<std::size_t>(
        std::ranges::count(cycle, kind, [](const OpenCall* open) { return open->call.kind; }));
  };
  if (count(CallKind::WaitSignal) > 0) return kSignalHint;
  const std::size_t sends = count(CallKind::Send);
  const std::size_t receives = count(CallKind::Recv);
  if (sends + receives == 0) {
    return "a rank's collectives meet in its own order, across all groups; look for one that a "
           "rank skips, or makes too late";
  }
  if (sends + receives < cycle.size()) {
    return "a rank is in a collective before it has made its end of a transfer; start that end "
           "first, with isend or irecv";
  }
  if (sends == 1 && receives == 1) return "a send and its receive meet only within one group";
  if (std::ranges::all_of(cycle, &OpenCall::blocking)) {
    if (receives == 0)
      return "a send may block until its receive is posted; use isend, or receive first on one "
             "side";
    if (sends == 0)
      return "each rank waits to receive before it sends; use irecv, or send first on one side";
  }
  // PyTorch makes send and recv of isend and irecv, so they never arrive as blocking calls.
  if (is_from_python(*cycle.front())) {
    return "check each transfer's peer; send and recv block, so swap them on one side, or start "
           "all transfers with batch_isend_irecv before the first wait";
  }
  return "check each transfer's peer, and start all of them before the first wait";
}

/// Names the less obvious ways to wait, if the cycle has a call with a handle in C++.
std::string_view handle_hint(const Cycle& cycle) {
  const auto waits_for_handle = [](const OpenCall* open) {
    return open->awaited && !open->blocking && !is_from_python(*open);
  };
  return std::ranges::any_of(cycle, waits_for_handle)
             ? "; a handle that is dropped waits too, and so do record(event) and wait(stream)"
             : "";
}

std::string polling_note(const Reports& reports, const std::vector<int>& blamed) {
  std::vector<int> ranks;
  for (const int rank : blamed) {
    if (reports.at(rank).polls) ranks.push_back(rank);
  }
  if (ranks.empty()) return "";
  const bool python = std::ranges::any_of(reports.at(ranks.front()).calls, is_from_python);
  return fmt::format(
      "\nnote: {} called {} {} times in a row; if work lies between them, declare it with "
      "elapse",
      name_ranks(ranks), python ? "is_completed()" : "test()", kMaxIdlePolls);
}

}  // namespace

const std::vector<int>& SharedRanks::list() const {
  static const std::vector<int> kNoRanks;
  return ranks_ ? *ranks_ : kNoRanks;
}

OpenCall open_call(const Operation& call, bool awaited) {
  return {.call = signature_of(call),
          .channel = call.is_transfer() ? call.channel : call.group->id,
          .members = call.group->members,
          .awaited = awaited,
          .group_id = call.group->id};
}

std::optional<DeadlockError> find_deadlock(const Reports& reports) {
  const WaitGraph graph(reports);
  const OrphanedCalls orphans = find_orphans(graph, reports);
  const std::vector<std::vector<int>> deadlocked_sets = graph.deadlocked_sets();
  if (deadlocked_sets.empty() && orphans.finished.empty()) return std::nullopt;

  std::vector<std::string> findings;
  std::string advice;
  std::vector<int> blamed;
  if (!deadlocked_sets.empty()) {
    for (const std::vector<int>& ranks : deadlocked_sets)
      blamed.insert(blamed.end(), ranks.begin(), ranks.end());
    findings.push_back(name_ranks(blamed) + " wait for each other");
    if (deadlocked_sets.size() > 1)
      findings.back() += fmt::format(", in {} separate cycles", deadlocked_sets.size());
    const Cycle cycle = graph.cycle();
    advice = fmt::format("{}{}\nhint: {}{}", cycle_text(cycle, blamed.size()),
                         polling_note(reports, blamed), cycle_hint(cycle), handle_hint(cycle));
  }
  if (!orphans.finished.empty()) {
    blamed.insert(blamed.end(), orphans.finished.begin(), orphans.finished.end());
    findings.push_back(orphans_headline(orphans));
    advice += fmt::format("\nhint: {}", orphans_hint(orphans));
  }
  blamed = sorted_set(std::move(blamed));
  return DeadlockError(fmt::format("deadlock: {}{}{}", fmt::join(findings, "; and "),
                                   table_text(graph, reports, blamed), advice),
                       blamed);
}

DeadlockError unsignalled_error(const Operation& wait) {
  const Signature call = signature_of(wait);
  CallTable table;
  table.add(call);
  const std::string headline =
      call.peer == call.rank
          ? fmt::format("rank {} waits for a signal from itself, and has sent none", call.rank)
          : fmt::format("rank {} has dropped its symmetric memory while rank {} still waits for it",
                        call.peer, call.rank);
  return DeadlockError(fmt::format("deadlock: {}{}\nhint: {}", headline, table.text(), kSignalHint),
                       {call.peer});
}

TimeoutError timeout_error(const Request& overdue, const Reports& reports) {
  return timeout_error(signature_of(overdue.operations().front()).rank, describe(overdue), reports);
}

TimeoutError timeout_error(int rank, std::string_view call, const Reports& reports) {
  const WaitGraph graph(reports);
  const std::vector<int> blamed = graph.root_cause_ranks(rank);
  return TimeoutError(
      fmt::format("timeout: rank {} gave up on {}{}{}\n"
                  "hint: if the ranks are only slow, raise the config's \"timeout\"",
                  rank, call, blamed.empty() ? "" : ", held up by " + name_ranks(blamed),
                  table_text(graph, reports, blamed)),
      blamed);
}

TimeoutError unfinished_error(const Reports& silent) {
  const auto [ranks, table] = last_calls(silent);
  return TimeoutError(fmt::format("timeout: the world cannot end, as {} stopped answering{}",
                                  name_ranks(ranks), table),
                      ranks);
}

std::string stuck_notice(const Reports& silent, std::chrono::nanoseconds waited) {
  const auto [ranks, table] = last_calls(silent);
  if (silent.begin()->second.polls) {
    return fmt::format(
        "rankwise: no call has ended for over {}, amid polling by {}{}\n"
        "hint: no error; but if they poll each other, that ends only at the timeout, in virtual "
        "time\n",
        format_duration(waited), name_ranks(ranks), table);
  }
  return fmt::format(
      "rankwise: still waiting for {}, in the program's own code for over {}{}\n"
      "hint: no error, unless it waits for another rank on a lock or a flag: that never ends\n",
      name_ranks(ranks), format_duration(waited), table);
}

}  // namespace rankwise::detail
