// Holds the wording of the errors for mismatches and races, and of lists of ranks. CallTable lays
// out the calls below each headline.

#include "rankwise/detail/diagnosis/call_errors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "diagnosis/call_table.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise::detail {
namespace {

constexpr std::size_t kMaxRanges = 5;
constexpr std::size_t kShortestStride = 5;

/// Returns how many ranks at the front of the list are each `step` above the one before.
std::size_t run_length(std::span<const int> ranks, int step) {
  std::size_t length = 1;
  while (length < ranks.size() && ranks[length] - ranks[length - 1] == step) ++length;
  return length;
}

/// Removes a range, an evenly spaced run or a single rank from the front, and returns its text.
std::string take_range(std::span<const int>& ranks) {
  const int step = ranks.size() > 1 ? ranks[1] - ranks[0] : 1;
  std::size_t length = run_length(ranks, step);
  if (step > 1 && length < kShortestStride) length = 1;
  const std::span<const int> run = ranks.first(length);
  ranks = ranks.subspan(length);
  if (length == 1) return std::to_string(run.front());
  if (step == 1) return fmt::format("{}-{}", run.front(), run.back());
  return fmt::format("{}, {}, ..., {}", run[0], run[1], run.back());
}

/// Returns the ranks whose signature differs from the majority's. Returns all ranks if no signature
/// is shared by more than half of them.
std::vector<int> minority_ranks(std::span<const Signature> calls) {
  const Signature* candidate = &calls.front();
  int votes = 0;
  // This is Boyer and Moore's majority vote.
  for (const Signature& call : calls) {
    if (votes == 0) candidate = &call;
    votes += difference(*candidate, call) ? -1 : 1;
  }
  std::vector<int> all;
  std::vector<int> others;
  for (const Signature& call : calls) {
    all.push_back(call.rank);
    if (difference(*candidate, call)) others.push_back(call.rank);
  }
  return sorted_set(2 * others.size() < all.size() ? others : all);
}

bool is_host_only(const Signature& call) { return call.place == DataPlace::Host; }

std::string_view mismatch_hint(std::span<const Signature> calls, std::string_view field) {
  const Signature& call = calls.front();
  if (field == "device" && std::ranges::any_of(calls, is_host_only)) {
    return "in PyTorch, all must pass CPU tensors or all CUDA tensors; in C++, a helper must meet "
           "the same helper";
  }
  if (call.is_transfer() && field == "name") {
    return "transfers between two ranks meet in order; look for a swap, or else give both ends one "
           "name, or one end none";
  }
  if (call.is_transfer()) {
    return "transfers between two ranks meet in order, and both ends need one dtype and shape";
  }
  if (field == "kind" || field == "name" || field == "number") {
    return "members must make a group's collectives in one order; look for a swap, or a call that "
           "only some make";
  }
  if (field == "root") return "all members must name the same root, counted within the group";
  if (field == "order of summation") return "all members must set tree_order alike";
  if (field == "batch") return "all members must put the same collectives into a batch";
  if (field == "rows" && call.kind == CallKind::AllToAll) {
    return "exchange the counts first, in an alltoall of send_rows";
  }
  if (field == "rows" && (call.kind == CallKind::Gather || call.kind == CallKind::Scatter)) {
    return "each member needs the count that the root lists for it in rows; gather or scatter the "
           "counts first";
  }
  return "all members must pass the same; if these are different steps, some skipped an earlier "
         "call";
}

}  // namespace

std::string format_ranks(std::vector<int> ranks) {
  ranks = sorted_set(std::move(ranks));
  std::span<const int> rest = ranks;
  std::vector<std::string> ranges;
  while (rest.size() == 1 || (!rest.empty() && ranges.size() < kMaxRanges))
    ranges.push_back(take_range(rest));
  return fmt::format("{} {}{}", ranks.size() == 1 ? "rank" : "ranks", fmt::join(ranges, ", "),
                     rest.empty() ? "" : fmt::format(" and {} more", rest.size()));
}

std::string name_ranks(std::vector<int> ranks) {
  ranks = sorted_set(std::move(ranks));
  return ranks.size() == 2 ? fmt::format("ranks {} and {}", ranks[0], ranks[1])
                           : format_ranks(std::move(ranks));
}

std::string describe(const Signature& call) {
  return fmt::format("{} at {}", call_text(call), site_text(call));
}

std::string describe(const Request& request) {
  return (request.operations().size() > 1 ? "the batch that begins with " : "") +
         describe(signature_of(request.operations().front()));
}

MismatchError mismatch_error(std::span<const Signature> calls) {
  const Signature& first = calls.front();
  std::string_view field = "arguments";
  for (const Signature& call : calls) {
    if (const std::optional<std::string_view> found = difference(first, call)) {
      field = *found;
      break;
    }
  }
  CallTable table;
  if (field == "rows" && first.kind == CallKind::AllToAll) {
    table.add(first, fmt::format("(sent to rank {})", calls.back().rank));
    table.add(calls.back(), fmt::format("(expected from rank {})", first.rank));
  } else {
    for (const Signature& call : calls)
      table.add(call, field == "device" && is_host_only(call) ? "(on the host)" : "");
  }
  const std::vector<int> blamed = minority_ranks(calls);
  return MismatchError(
      fmt::format("mismatch: ranks disagree about the {} of {} #{} in group {}{}\nhint: {}", field,
                  first.is_transfer() ? "their transfer" : "call", first.number, quote(first.group),
                  table.text(blamed), mismatch_hint(calls, field)),
      blamed);
}

RaceError overwrite_error(const Operation& call, bool output) {
  const Signature signature = signature_of(call);
  CallTable table;
  table.add(signature);
  return RaceError(fmt::format("race: rank {} wrote into a call's {} before the wait{}\nhint: {}",
                               signature.rank, output ? "output" : "input", table.text(),
                               output ? "wait first" : "wait first, or give the call a clone"),
                   {signature.rank});
}

RaceError overlap_error(const Operation& call, const Operation& later) {
  const Signature signature = signature_of(call);
  CallTable table;
  table.add(signature, "(not yet waited for)");
  table.add(signature_of(later));
  return RaceError(
      fmt::format("race: rank {} has two calls on the same memory, and one writes it{}\n"
                  "hint: wait for the first before you make the second",
                  signature.rank, table.text()),
      {signature.rank});
}

RaceError local_access_error(const Operation& call, const Tensor& tensor, bool written,
                             std::string_view what, const CallSite& site) {
  const Signature signature = signature_of(call);
  CallTable table;
  table.add(signature, "(not yet waited for)");
  return RaceError(
      fmt::format("race: {} at {} on rank {} {} {} while a call still {} that memory{}\n"
                  "hint: wait for the call first",
                  what, location_of(site), signature.rank, written ? "writes" : "reads",
                  to_string(tensor), written ? "uses" : "writes", table.text()),
      {signature.rank});
}

RaceError owner_write_error(const Signature& call, std::int64_t index) {
  CallTable table;
  table.add(call);
  return RaceError(
      fmt::format("race: rank {0} {4}s element {2} of rank {1}'s symmetric memory, which rank {1} "
                  "may write before or after that{3}\n"
                  "hint: let rank {1} signal after it writes, and wait for that before the {4}; "
                  "signal back before rank {1} writes again",
                  call.rank, call.peer, index, table.text(), name_of(call.kind)),
      sorted_set({call.rank, call.peer}));
}

RaceError sharing_error(const Operation& one, const Operation& other) {
  CallTable table;
  std::vector<int> ranks;
  for (const Signature& call : {signature_of(one), signature_of(other)}) {
    table.add(call);
    ranks.push_back(call.rank);
  }
  return RaceError(fmt::format("race: {} pass the same memory to a call that writes it{}\n"
                               "hint: ranks are threads here; let each make its own tensor, in "
                               "place of capturing one",
                               name_ranks(ranks), table.text()),
                   sorted_set(ranks));
}

BackendError device_error(const Operation& call, std::string_view reason) {
  const Signature signature = signature_of(call);
  return BackendError(
      fmt::format("rank {} cannot go on with {}: {}", signature.rank, describe(signature), reason),
      {signature.rank});
}

UsageError unwaited_capture_error(const Request& request) {
  return UsageError(
      describe(request) +
          " was captured into a CUDA graph, but no stream of the capture waited for it",
      {request.operations().front().group->global_rank()});
}

std::string text_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    return known.what();
  }
}

bool is_failure_of(int rank, const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const PeerError& peer_error) {
    return peer_error.ranks() == std::vector{rank};
  } catch (...) {
    return false;
  }
}

}  // namespace rankwise::detail
