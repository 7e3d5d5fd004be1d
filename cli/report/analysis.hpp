// Works out where the time of a traced run goes, and which rank holds up the others. Only
// `rankwise report` and its tests use it. Times are in seconds, and are summed over all ranks
// unless they belong to one rank.

#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "report/timeline.hpp"

namespace rankwise::cli {

/// How time was spent. For a rank, `compute`, `waiting` and `moving` add up to its lifetime. A rank
/// that runs ahead counts as blocked while a call is open and nothing computes. On a virtual GPU,
/// `idle` is the rest of the run.
struct TimeBreakdown {
  double compute = 0;  ///< The rank was not blocked.
  double waiting = 0;  ///< The rank was blocked, and none of its data was moving.
  double moving = 0;   ///< The rank was blocked, and some of its data was moving.
  double hidden = 0;   ///< The part of `compute` during which data was moving.
  double idle = 0;     ///< Nothing computed on the rank's virtual GPU, and no call was open.

  double exposed() const { return waiting + moving; }
};

/// The totals for the calls of one kind from one source line.
struct SiteCost {
  std::string site;
  std::string call;
  std::set<std::string> tensors;
  std::map<std::string, double> algorithms;  ///< The time spent moving data, by algorithm.
  double calls = 0;
  double bytes = 0;
  TimeBreakdown breakdown;  ///< Its `compute` and `idle` are always zero.
};

/// The totals for the kernels of one name from one source line.
struct KernelCost {
  std::string site;
  std::string name;
  double launches = 0;
  double bytes = 0;
  double time = 0;
};

/// The total time of the spans of one name.
struct SpanCost {
  double host = 0;
  double gpu = 0;  ///< While some stream was in such a span.
};

/// The rank that delays the others most.
struct Straggler {
  int rank;
  double cost;       ///< How long the others were blocked because this rank arrived last.
  std::string site;  ///< The call site at which its lateness cost most.
};

struct Analysis {
  std::map<int, TimeBreakdown> ranks;
  std::vector<SiteCost> sites;            ///< Sorted by exposed time, the largest first.
  std::vector<KernelCost> kernels;        ///< Sorted by time, the largest first.
  std::map<std::string, SpanCost> spans;  ///< By name.
  std::optional<Straggler> straggler;

  /// Returns the sum of all ranks' times.
  double total_time() const {
    double sum = 0;
    for (const auto& [rank, breakdown] : ranks)
      sum += breakdown.compute + breakdown.exposed() + breakdown.idle;
    return sum;
  }
};

Analysis analyse(const Timeline& timeline);

}  // namespace rankwise::cli
