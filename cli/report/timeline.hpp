// A trace file, read back into each rank's calls, waits, spans and kernels. `rankwise report` and
// its tests analyse and draw it. Times are in seconds.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "report/intervals.hpp"

namespace rankwise::cli {

struct TracedCall {
  Interval time;
  /// How long the call waited before its data began to move.
  double waiting;
  std::string name;
  std::string tensor;
  std::string site;
  std::string algorithm;
  /// An id that matching calls on different ranks share. The trace's key for it is "meeting".
  std::string match_id;
  std::uint64_t request;
  double bytes;
  bool failed;

  Interval moving() const { return {time.begin + waiting, time.end}; }
};

/// A time during which the rank's program was blocked on a request.
struct TracedWait {
  Interval time;
  std::uint64_t request;
};

/// A range of time that the user named with a Span.
struct TracedSpan {
  Interval time;
  std::string name;
};

struct TracedKernel {
  Interval time;
  std::string name;
  std::string site;
  double bytes;
};

struct RankTimeline {
  Interval lifetime;  ///< The part of the rank's run that the trace covers.
  std::vector<TracedCall> calls;
  std::vector<TracedWait> waits;
  std::vector<TracedSpan> spans;
  std::vector<TracedSpan> stream_spans;  ///< The spans as the streams of a virtual GPU show them.
  std::vector<TracedKernel> kernels;
  std::vector<Interval> host_compute;  ///< What the host declared with elapse().
  std::optional<double> peak_memory;   ///< Of a virtual GPU, in bytes.
  /// Whether the simulated host queues work on streams or events. Its waits then do not tell when
  /// the rank computes.
  bool runs_ahead = false;
  bool closed = false;     ///< Whether the trace has the event that the rank writes at its end.
  bool truncated = false;  ///< Whether the rank dropped events because of "trace_limit".
};

struct Timeline {
  std::string backend;
  int world_size = 0;
  Interval time;
  std::map<int, RankTimeline> ranks;
  /// The error that ended the run, or empty if the trace records none.
  std::string failure;
  bool has_virtual_gpus = false;
};

/// Reads a trace file. If it cannot, it throws a UsageError that names the file.
Timeline read_timeline(const std::string& file);

/// Draws the timeline as an SVG. Of a large world it shows a sample of the ranks, which always
/// includes `straggler`.
std::string timeline_svg(const Timeline& timeline, std::optional<int> straggler);

}  // namespace rankwise::cli
