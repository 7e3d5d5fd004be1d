// The figures that `rankwise report` prints, as text or as JSON. Only cli/report uses them. Times
// are in seconds. Counts and times are those of a mean rank, unless they name a rank.

#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "report/analysis.hpp"

namespace rankwise::cli {

struct Summary {
  /// One part of the ranks' time.
  struct Part {
    std::string_view key;    ///< Its name in JSON.
    std::string_view title;  ///< Its name in the text.
    double mean = 0;
    double share = 0;  ///< Its fraction of all ranks' time.
    double most = 0;
    int most_rank = 0;
  };
  struct Site {
    std::string site;
    std::string call;
    std::set<std::string> tensors;
    double count;
    double bytes;  ///< Of a mean call.
    double exposed;
    double waiting;
    double hidden;
    std::string algorithm;  ///< The one that spent the longest time moving data.
  };
  struct Kernel {
    std::string site;
    std::string name;
    double count;
    double bytes;  ///< Of a mean launch.
    double each;
    double total;
  };
  struct Span {
    std::string name;
    double host;
    double gpu;
  };
  struct PeakMemory {
    double bytes;
    int rank;
  };

  int world_size = 0;
  std::string backend;
  double time = 0;
  std::string failure;  ///< It is empty if the trace records none.
  std::vector<int> missing_ranks;
  std::vector<int> unfinished_ranks;  ///< Their traces break off.
  std::vector<int> truncated_ranks;   ///< Their traces stop at "trace_limit".
  bool has_virtual_gpus = false;
  std::vector<Part> parts;
  std::map<int, TimeBreakdown> ranks;
  /// These three lists begin with what costs most.
  std::vector<Site> sites;
  std::vector<Kernel> kernels;
  std::vector<Span> spans;
  std::optional<PeakMemory> peak_memory;
  /// Its cost is the mean over the other ranks.
  std::optional<Straggler> straggler;
};

Summary summarize(const Timeline& timeline);

/// Returns tables and sentences. Of each list, they show only the beginning.
std::string summary_text(const Summary& summary);
std::string summary_json(const Summary& summary);

}  // namespace rankwise::cli
