#include "rankwise/detail/diagnosis.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>

#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {
namespace {

constexpr std::size_t kMaxLines = 20;
constexpr std::size_t kMaxRanges = 8;

std::vector<int> sorted_set(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

std::string call_text(const Signature& call) {
  std::string text = fmt::format("{}{}", call.uneven ? "uneven " : "", name_of(call.kind));
  if (!call.is_transfer()) text += fmt::format(" #{}", call.number);
  switch (call.kind) {
    case CallKind::Send:
      text += fmt::format(" to {}", call.peer);
      break;
    case CallKind::Recv:
      text += fmt::format(" from {}", call.peer);
      break;
    case CallKind::AllReduce:
    case CallKind::ReduceScatter:
      text += fmt::format(" ({})", to_string(call.op));
      break;
    case CallKind::Reduce:
      text += fmt::format(" ({}, root {})", to_string(call.op), call.peer);
      break;
    case CallKind::Broadcast:
    case CallKind::Gather:
    case CallKind::Scatter:
      text += fmt::format(" (root {})", call.peer);
      break;
    default:
      break;
  }
  if (call.batch_size > 1) text += fmt::format(" in a batch of {}", call.batch_size);
  if (call.group != "world") text += fmt::format(" in {}", quote(call.group));
  return text;
}

std::string tensor_text(const Signature& call) {
  if (call.kind == CallKind::Barrier || call.kind == CallKind::Split) return "";
  std::string text = to_string(call.dtype) + to_string(call.shape);
  if (call.uneven) text = fmt::format("{} of {}", call.rows, text);
  if (!call.name.empty()) text += fmt::format(" {}", quote(call.name));
  return call.meta ? text + " on meta" : text;
}

std::string site_text(const Signature& call) { return fmt::format("{}:{}", call.file, call.line); }

/// Aligned lines of ranks and their calls. Ranks whose lines would read the same share one.
class Table {
 public:
  void add(const Signature& call, const std::string& remark = "") {
    ranks_[{call_text(call), tensor_text(call), site_text(call), remark}].push_back(call.rank);
  }

  void add(std::span<const Stall> stalls) {
    for (const Stall& stall : stalls) {
      const std::string remark =
          stall.awaited.empty() ? "" : fmt::format("(waiting for {})", format_ranks(stall.awaited));
      for (const Signature& call : stall.calls) add(call, remark);
    }
  }

  std::string text() const {
    std::vector<std::pair<std::vector<int>, Cells>> lines;
    lines.reserve(ranks_.size());
    for (const auto& [cells, ranks] : ranks_) lines.emplace_back(sorted_set(ranks), cells);
    std::ranges::sort(lines);
    lines.resize(std::min(lines.size(), kMaxLines));

    std::size_t ranks_width = 0;
    std::array<std::size_t, 3> widths{};
    for (const auto& [ranks, cells] : lines) {
      ranks_width = std::max(ranks_width, format_ranks(ranks).size());
      for (std::size_t i = 0; i < widths.size(); ++i) {
        widths[i] = std::max(widths[i], cells[i].size());
      }
    }
    std::string text;
    for (const auto& [ranks, cells] : lines) {
      text += fmt::format("\n  {:{}}  {:{}}  {:{}}  {:{}}  {}", format_ranks(ranks), ranks_width,
                          cells[0], widths[0], cells[1], widths[1], cells[2], widths[2], cells[3]);
      text.erase(text.find_last_not_of(' ') + 1);
    }
    if (ranks_.size() > kMaxLines) {
      text += fmt::format("\n  ... and {} more calls", ranks_.size() - kMaxLines);
    }
    return text;
  }

 private:
  using Cells = std::array<std::string, 4>;
  std::map<Cells, std::vector<int>> ranks_;
};

/// The ranks outside the party that holds most of them; all ranks, if no party holds over half.
std::vector<int> dissenters(std::span<const Signature> calls) {
  const Signature* leader = &calls.front();
  int lead = 0;
  for (const Signature& call : calls) {  // Boyer and Moore's majority vote.
    if (lead == 0) leader = &call;
    lead += difference(*leader, call) ? -1 : 1;
  }
  std::vector<int> all;
  std::vector<int> others;
  for (const Signature& call : calls) {
    all.push_back(call.rank);
    if (difference(*leader, call)) others.push_back(call.rank);
  }
  return sorted_set(2 * others.size() < all.size() ? others : all);
}

std::vector<int> all_awaited(std::span<const Stall> stalls) {
  std::vector<int> ranks;
  for (const Stall& stall : stalls) {
    ranks.insert(ranks.end(), stall.awaited.begin(), stall.awaited.end());
  }
  return sorted_set(ranks);
}

}  // namespace

std::string format_ranks(std::vector<int> ranks) {
  ranks = sorted_set(std::move(ranks));
  std::vector<std::string> ranges;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    if (ranges.size() == kMaxRanges) {
      ranges.push_back(fmt::format("and {} more", ranks.size() - first));
      break;
    }
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(ranks[first])
                                   : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  return fmt::format("{} {}", ranks.size() == 1 ? "rank" : "ranks", fmt::join(ranges, ", "));
}

std::string describe(const Request& request) {
  const Signature first = signature_of(request.operations().front());
  return fmt::format("{}{} at {}",
                     request.operations().size() > 1 ? "the batch that begins with " : "",
                     call_text(first), site_text(first));
}

MismatchError mismatch_error(std::span<const Signature> calls) {
  const Signature& first = calls.front();
  std::optional<std::string_view> field;
  Table table;
  for (const Signature& call : calls) {
    if (!field) field = difference(first, call);
    table.add(call);
  }
  return MismatchError(
      fmt::format("mismatch: ranks disagree about the {} of {} in group {}{}",
                  field.value_or("arguments"),
                  first.is_transfer() ? "a transfer" : fmt::format("call #{}", first.number),
                  quote(first.group), table.text()),
      dissenters(calls));
}

RaceError overwrite_error(const Operation& call) {
  const Signature signature = signature_of(call);
  Table table;
  table.add(signature);
  return RaceError(fmt::format("race: rank {} wrote into a buffer between its call and the wait{}\n"
                               "hint: wait first, or give the call a clone",
                               signature.rank, table.text()),
                   {signature.rank});
}

RaceError overlap_error(const Operation& call, const Operation& later) {
  const Signature signature = signature_of(call);
  Table table;
  table.add(signature, "(not yet waited for)");
  table.add(signature_of(later));
  return RaceError(
      fmt::format("race: rank {} has two calls on the same memory, and one writes it{}\n"
                  "hint: wait for the first before you make the second",
                  signature.rank, table.text()),
      {signature.rank});
}

DeadlockError deadlock_error(std::span<const Stall> stalls, std::span<const int> finished) {
  Table table;
  table.add(stalls);
  const std::vector<int> awaited = all_awaited(stalls);
  std::vector<int> gone;
  std::ranges::set_intersection(awaited, sorted_set({finished.begin(), finished.end()}),
                                std::back_inserter(gone));
  if (!gone.empty()) {
    return DeadlockError(fmt::format("deadlock: {} finished while others still wait{}",
                                     format_ranks(gone), table.text()),
                         gone);
  }
  const bool sends = std::ranges::any_of(
      stalls, [](const Stall& stall) { return stall.calls.front().kind == CallKind::Send; });
  return DeadlockError(
      fmt::format("deadlock: {} wait for each other{}{}", format_ranks(awaited), table.text(),
                  sends ? "\nhint: a send may block until its receive is posted; use isend, or "
                          "receive first on one side"
                        : ""),
      awaited);
}

TimeoutError timeout_error(const Request& overdue, std::span<const Stall> stalls) {
  Table table;
  table.add(stalls);
  return TimeoutError(
      fmt::format("timeout: rank {} gave up on {}{}\nhint: if the ranks are only slow, raise the "
                  "config's \"timeout\"",
                  signature_of(overdue.operations().front()).rank, describe(overdue), table.text()),
      all_awaited(stalls));
}

}  // namespace rankwise::detail
