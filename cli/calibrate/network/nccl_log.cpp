// Parses the output of nccl-tests for read_measurements(). A run lists its ranks, and then prints
// one row for each size:
//
//   size  count  type  [redop]  [root]  time algbw busbw errors  (again, in place)
//
// The set of columns depends on the version of nccl-tests and on the collective.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>
#include <utility>

#include "calibrate/network/measurements.hpp"
#include "calibrate/network/nccl_lines.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/detail/util/units.hpp"
#include "util/text.hpp"
#include "util/words.hpp"

namespace rankwise::cli {
namespace {

constexpr std::string_view kAfterWrongResults =
    "the times of a cluster that gives wrong results cannot be trusted, so repeat the run";

/// One row of a log, with the columns that hint at which collective it timed.
struct Timing {
  double bytes;
  double seconds;
  double bus_ratio;  // The bus bandwidth divided by the algorithm bandwidth.
  bool reduces;
  bool rooted;
  bool checked_in_place;
};

std::optional<Timing> parse_row(const Words& words, bool has_root) {
  const auto type = type_in_row(words);
  auto next = type + 1;
  Timing row{.bytes = parse_number(type[-2]).value()};
  if (next != words.end() && std::isalpha(static_cast<unsigned char>(next->front())) != 0)
    row.reduces = *next++ != "none";
  if (next != words.end() && has_root)
    row.rooted = detail::parse_integer(*next++).value_or(-1) >= 0;
  if (words.end() - next < 3) return std::nullopt;
  const std::optional<double> time = parse_number(next[0]);
  const std::optional<double> speed = parse_number(next[1]);
  const std::optional<double> bus = parse_number(next[2]);
  if (!time || !speed || !bus || *time < 1e-3 || *time > 1e12) return std::nullopt;
  row.seconds = *time / 1e6;
  row.bus_ratio = *speed > 0 ? *bus / *speed : 0;
  row.checked_in_place = std::count(next, words.end(), "N/A") != 1;
  return row;
}

/// Infers the collective from the largest row of a run. Returns nothing if the columns fit more
/// than one. `unchecked` says that the run did not check its results.
std::optional<CallKind> infer_op(const Timing& row, int ranks, bool unchecked) {
  const double share = (ranks - 1.0) / ranks;
  const auto is = [&](double ratio) {
    return std::abs(row.bus_ratio / ratio - 1) < 0.3 / std::max(ranks, 10);
  };
  if (row.rooted && row.reduces) return CallKind::Reduce;
  if (row.rooted) return is(1) ? std::optional(CallKind::Broadcast) : std::nullopt;
  if (!row.checked_in_place) return row.reduces || is(1) ? CallKind::Send : CallKind::AllToAll;
  if (!row.reduces) return unchecked ? std::nullopt : std::optional(CallKind::AllGather);
  if (ranks == 2 && unchecked && row.bus_ratio > 0.75) return std::nullopt;
  if (row.bus_ratio > 1.5 * share) return CallKind::AllReduce;
  if (is(share)) return CallKind::ReduceScatter;
  return is(1) ? std::optional(CallKind::Send) : std::nullopt;
}

struct RankLocation {
  std::string host;
  std::string group;
};

class LogReader {
 public:
  LogReader(std::optional<CallKind> op, std::set<std::string>& warnings)
      : default_op_(op), warnings_(warnings) {}

  void read(const Words& words) {
    const auto has = [&](std::string_view word) { return std::ranges::count(words, word) > 0; };
    if (type_in_row(words) != words.end()) {
      const std::optional<Timing> row = parse_row(words, has_root_);
      if (!row) return void(++broken_rows_);
      require_right_results(words);
      unchecked_ = std::ranges::count(words, "N/A") >= 2;
      if (row->bytes > 0) timings_.push_back(*row);
      require_few_timings(rows_.size() + timings_.size());
    } else if (has("Rank") && has("on") && has("device")) {
      note_rank(words);
    } else if (has("size") && has("count") && has("algbw")) {
      note_heading(words);
    } else if (has("FAILED") || has("failure")) {
      note_failure(words);
    } else if (!has("concluded:")) {
      for (const std::string_view word : words) note_program(word);
    }
  }

  std::vector<Measurement> finish() {
    end_table();
    if (broken_rows_ > 0)
      warnings_.insert(fmt::format("{} of its rows are broken off, and left out", broken_rows_));
    return std::move(rows_);
  }

 private:
  void note_heading(const Words& words) {
    end_table();
    if (std::ranges::count(words, "cputime") > 0) {
      throw UsageError(
          "its column \"cputime\" has the host's time to launch a call, and not the call's time; "
          "run nccl-tests without -C 1");
    }
    has_root_ = std::ranges::count(words, "root") > 0;
    wrong_columns_.clear();
    const auto type = std::ranges::find(words, "type");
    for (auto column = type; column != words.end(); ++column) {
      if (*column == "#wrong") wrong_columns_.push_back(column - type);
    }
  }

  /// A run that was cut short has no closing verdict, so each row's own is checked too.
  void require_right_results(const Words& row) const {
    const auto type = type_in_row(row);
    for (const std::ptrdiff_t column : wrong_columns_) {
      // A count of 0 may be followed by the digits of a host's name, from a debug line.
      if (column >= row.end() - type || type[column].starts_with('0')) continue;
      if (parse_number(type[column]).value_or(0) == 0) continue;
      throw UsageError(fmt::format(
          "its run FAILED: the column \"#wrong\" counts {} wrong values at {} bytes; {}",
          type[column], type[-2], kAfterWrongResults));
    }
  }

  /// Wrong results are refused. After a crash, or a bandwidth below the one that the run was told
  /// to expect, the times in the log are still true.
  void note_failure(const Words& words) {
    const std::string line =
        printable(detail::shorten(fmt::format("{}", fmt::join(words, " ")), 200));
    if (line.find("Out of bounds values") != std::string::npos)
      throw UsageError(fmt::format("its run says \"{}\"; {}", line, kAfterWrongResults));
    if (std::exchange(failure_noted_, true)) return;
    warnings_.insert(fmt::format("it says \"{}\", so its timings may not be typical", line));
  }

  /// Takes the collective from the name of the test program, if `word` is one. That name appears in
  /// "Collective test starting: all_reduce_perf", or in the command that started the run.
  void note_program(std::string_view word) {
    word.remove_prefix(word.rfind('/') + 1);
    const std::size_t suffix = word.find("_perf");
    if (suffix == std::string_view::npos) return;
    end_table();
    named_op_ = parse_op(word.substr(0, suffix));
    unsupported_test_ =
        !named_op_ && (word.starts_with("hypercube") || word.starts_with("alltoallv"));
  }

  void note_rank(const Words& words) {
    if (!timings_.empty()) end_table();
    const auto number = std::ranges::find(words, "Rank") + 1;
    const auto host = std::ranges::find(words, "on") + 1;
    const std::optional<std::int64_t> rank =
        number == words.end() ? std::nullopt : detail::parse_integer(*number);
    if (!rank || host == words.end() || *rank < 0 || *rank >= detail::kMaxWorldSize) return;
    // A rank that follows a table, or that is listed a second time, begins a new run.
    if (std::exchange(ranks_used_, false) || locations_.contains(*rank)) locations_.clear();
    const auto group = std::ranges::find(words, "Group");
    locations_[*rank] = {std::string(*host), group != words.end() && group + 1 != words.end()
                                                 ? std::string(group[1])
                                                 : ""};
  }

  void end_table() {
    if (timings_.empty()) return;
    const std::vector<Timing> timings = std::exchange(timings_, {});
    const std::optional<CallKind> named_op = std::exchange(named_op_, std::nullopt);
    ranks_used_ = true;
    if (std::exchange(unsupported_test_, false)) return;
    if (locations_.empty() || locations_.rbegin()->first + 1 != std::ssize(locations_)) {
      throw UsageError(
          "it lacks some of the lines \"Rank N ... on HOST\" that say where the ranks ran");
    }
    // Under NCCL_TESTS_SPLIT, each group runs the call on its own.
    int ranks = 0;
    int per_node = 0;
    for (const auto& [rank, location] : locations_) {
      if (location.group != locations_[0].group) continue;
      ++ranks;
      if (location.host == locations_[0].host) ++per_node;
    }
    std::optional<CallKind> kind = named_op ? named_op : default_op_;
    if (!kind)
      kind = infer_op(*std::ranges::max_element(timings, {}, &Timing::bytes), ranks, unchecked_);
    if (!kind && ranks > 1)
      throw UsageError("it does not tell which collective it timed; say so with --op");
    for (const Timing& row : timings)
      rows_.push_back(
          {kind.value_or(CallKind::Barrier), ranks, per_node, row.bytes, row.seconds, true});
  }

  std::optional<CallKind> default_op_;
  std::set<std::string>& warnings_;
  std::optional<CallKind> named_op_;
  bool unsupported_test_ = false;  // Whether the test times a call that Rankwise does not have.
  bool has_root_ = true;
  std::vector<std::ptrdiff_t> wrong_columns_;  // Counted from the type column.
  bool failure_noted_ = false;
  bool unchecked_ = false;
  bool ranks_used_ = false;
  int broken_rows_ = 0;
  std::map<std::int64_t, RankLocation> locations_;
  std::vector<Timing> timings_;
  std::vector<Measurement> rows_;
};

}  // namespace

std::vector<Measurement> read_nccl_log(const std::vector<std::string_view>& lines,
                                       std::optional<CallKind> op,
                                       std::set<std::string>& warnings) {
  LogReader reader(op, warnings);
  for_each_own_line(lines, [&](const Words& words) { reader.read(words); });
  return reader.finish();
}

}  // namespace rankwise::cli
