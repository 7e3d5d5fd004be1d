// Formats a summary as the tables and sentences that `rankwise report` prints.

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "report/summary.hpp"
#include "util/text.hpp"

namespace rankwise::cli {
namespace {

using Table = std::vector<std::vector<std::string>>;

constexpr std::size_t kTopLines = 8;

template <class Line>
std::span<const Line> top_lines(const std::vector<Line>& lines) {
  return std::span(lines).first(std::min(lines.size(), kTopLines));
}

std::string notes_text(const Summary& summary) {
  std::string text;
  if (!summary.failure.empty())
    text += fmt::format("The run failed: {}\n", printable(summary.failure));
  const auto note = [&](const std::vector<int>& ranks, std::string_view what) {
    if (!ranks.empty())
      text += fmt::format("The trace of {} {}.\n", detail::format_ranks(ranks), what);
  };
  note(summary.missing_ranks,
       summary.backend == "sim"
           ? "is missing: not played, or ended early"
           : "is missing: killed early, or on a host that does not share this file");
  note(summary.unfinished_ranks,
       "breaks off, as when a process exits early or is killed, or the disk is full");
  note(summary.truncated_ranks, "stops at the config's \"trace_limit\"");
  return text;
}

std::string breakdown_text(const Summary& summary) {
  Table table{{"", "mean", "share", "most", ""}};
  for (const Summary::Part& part : summary.parts) {
    table.push_back({std::string(part.title), time_text(part.mean),
                     fmt::format("{:.1f}%", 100 * part.share), time_text(part.most),
                     fmt::format("on rank {}", part.most_rank)});
  }
  return table_text(table, "<>>><");
}

std::string sites_text(const Summary& summary) {
  if (summary.sites.empty()) return "";
  Table table{{"site", "call", "count", "size", "exposed", "waiting", "hidden", "algorithm"}};
  for (const Summary::Site& site : top_lines(summary.sites)) {
    const std::string tensor = site.tensors.size() == 1 ? " " + *site.tensors.begin() : "";
    table.push_back({printable(site.site), printable(site.call + tensor),
                     fmt::format("{:.6g}", site.count), bytes_text(site.bytes),
                     time_text(site.exposed), time_text(site.waiting), time_text(site.hidden),
                     printable(site.algorithm)});
  }
  return "\nThe call sites that cost most, for a mean rank:\n" + table_text(table, "<<>>>>><");
}

std::string kernels_text(const Summary& summary) {
  if (summary.kernels.empty()) return "";
  Table table{{"site", "kernel", "count", "size", "each", "total"}};
  for (const auto& [site, name, count, bytes, each, total] : top_lines(summary.kernels)) {
    table.push_back({printable(site), printable(name), fmt::format("{:.6g}", count),
                     bytes_text(bytes), time_text(each), time_text(total)});
  }
  return "\nThe kernels that cost most, for a mean rank:\n" + table_text(table, "<<>>>>");
}

std::string spans_text(const Summary& summary) {
  if (summary.spans.empty()) return "";
  const bool has_gpu = !summary.kernels.empty();
  Table table;
  if (has_gpu) table.push_back({"span", "host", "GPU"});
  for (const auto& [name, host, gpu] : top_lines(summary.spans)) {
    table.push_back({printable(name), time_text(host)});
    if (has_gpu) table.back().push_back(time_text(gpu));
  }
  return "\nThe longest spans, for a mean rank:\n" + table_text(table, has_gpu ? "<>>" : "<>");
}

std::string memory_text(const Summary& summary) {
  if (!summary.peak_memory) return "";
  return fmt::format("\nThe GPU's memory peaks at {}, on rank {}.\n",
                     bytes_text(summary.peak_memory->bytes), summary.peak_memory->rank);
}

std::string straggler_text(const Summary& summary) {
  if (!summary.straggler) return "\nNo straggler stands out.\n";
  const auto& [rank, cost, site] = *summary.straggler;
  return fmt::format(
      "\nThe straggler is rank {}. The others wait {} for it on average, most of all when it is "
      "late for {}.\n",
      rank, time_text(cost), printable(site));
}

}  // namespace

std::string summary_text(const Summary& summary) {
  return fmt::format("{} {} on {}, for {}\n{}\n{}{}{}{}{}{}", summary.world_size,
                     summary.world_size == 1 ? "rank" : "ranks", printable(summary.backend),
                     time_text(summary.time), notes_text(summary), breakdown_text(summary),
                     sites_text(summary), kernels_text(summary), spans_text(summary),
                     memory_text(summary), straggler_text(summary));
}

}  // namespace rankwise::cli
