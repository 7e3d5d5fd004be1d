// Reads measured timings from nccl-tests' logs and from CSV tables, for `rankwise calibrate`.
// `rankwise bench` uses the same names for calls, so that its output can be read back.

#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/operation.hpp"

namespace rankwise::cli {

/// The most timings that one fit takes.
constexpr std::size_t kMaxTimings = 20'000;

/// One timed call. `bytes` has the meaning of nccl-tests' size column.
struct Measurement {
  CallKind kind;  ///< Send stands for "sendrecv", in which each rank sends to the next in a ring.
  int ranks;
  std::optional<int> ranks_per_node;  ///< Empty if the file does not state it.
  double bytes;
  double seconds;
  bool on_nccl = false;  ///< Whether the call is known to have run on NCCL.
};

/// Returns the name that `rankwise bench --op` has for this kind of call.
std::string_view op_name(CallKind kind);
/// Returns the kind of call that has this name in `rankwise bench` or in nccl-tests, if any.
/// Capitals and punctuation do not count.
std::optional<CallKind> parse_op(std::string_view name);

/// Reads a log of nccl-tests or a CSV table, and leaves out runs with one rank. `op` is the call to
/// assume for a log that does not name its own. Throws a UsageError that names the file, and the
/// line if there is one. Calls `warn` with each warning about the timings.
std::vector<Measurement> read_measurements(
    const std::string& file, std::optional<CallKind> op,
    const std::function<void(const std::string&)>& warn = [](const std::string&) {});

/// Throws a UsageError if `count` is over kMaxTimings.
void require_few_timings(std::size_t count);

// The readers of the two formats. Their errors do not name a file.

/// Returns nothing if no line is a heading with a time_us column.
std::optional<std::vector<Measurement>> read_table(const std::vector<std::string_view>& lines);
/// Adds to `warnings` what the user should know about the timings.
std::vector<Measurement> read_nccl_log(const std::vector<std::string_view>& lines,
                                       std::optional<CallKind> op, std::set<std::string>& warnings);

}  // namespace rankwise::cli
