// Implements summarize(), which turns the sums of the analysis into the figures of a mean rank.

#include "report/summary.hpp"

#include <algorithm>
#include <functional>

namespace rankwise::cli {
namespace {

void add_incomplete_ranks(const Timeline& timeline, Summary& summary) {
  for (int rank = 0; rank < timeline.world_size; ++rank) {
    const auto found = timeline.ranks.find(rank);
    if (found == timeline.ranks.end()) {
      summary.missing_ranks.push_back(rank);
    } else if (found->second.truncated) {
      summary.truncated_ranks.push_back(rank);
    } else if (!found->second.closed) {
      summary.unfinished_ranks.push_back(rank);
    }
  }
}

std::vector<Summary::Part> parts_of_time(const Analysis& analysis, bool has_virtual_gpus) {
  const double total_time = analysis.total_time();
  const auto part = [&](std::string_view key, std::string_view title, auto time_of) {
    Summary::Part result{.key = key, .title = title, .most = -1};
    double sum = 0;
    for (const auto& [rank, breakdown] : analysis.ranks) {
      const double time = std::invoke(time_of, breakdown);
      sum += time;
      if (time <= result.most + 1e-9) continue;
      result.most = time;
      result.most_rank = rank;
    }
    result.mean = sum / static_cast<double>(analysis.ranks.size());
    result.share = total_time > 0 ? sum / total_time : 0;
    return result;
  };
  std::vector parts{part("compute", "compute", &TimeBreakdown::compute),
                    part("exposed", "exposed communication", &TimeBreakdown::exposed),
                    part("waiting", "  waiting for others", &TimeBreakdown::waiting),
                    part("moving", "  moving data", &TimeBreakdown::moving),
                    part("hidden", "hidden communication", &TimeBreakdown::hidden)};
  if (has_virtual_gpus) parts.push_back(part("idle", "idle", &TimeBreakdown::idle));
  return parts;
}

}  // namespace

Summary summarize(const Timeline& timeline) {
  const Analysis analysis = analyse(timeline);
  const auto ranks = static_cast<double>(analysis.ranks.size());
  Summary summary{.world_size = timeline.world_size,
                  .backend = timeline.backend,
                  .time = timeline.time.length(),
                  .failure = timeline.failure,
                  .has_virtual_gpus = timeline.has_virtual_gpus,
                  .parts = parts_of_time(analysis, timeline.has_virtual_gpus),
                  .ranks = analysis.ranks,
                  .straggler = analysis.straggler};
  add_incomplete_ranks(timeline, summary);
  if (summary.straggler) summary.straggler->cost /= ranks - 1;

  for (const auto& [site, call, tensors, algorithms, calls, bytes, time] : analysis.sites) {
    const auto longest =
        std::ranges::max_element(algorithms, {}, [](const auto& entry) { return entry.second; });
    summary.sites.push_back({site, call, tensors, calls / ranks, bytes / calls,
                             time.exposed() / ranks, time.waiting / ranks, time.hidden / ranks,
                             longest->first});
  }
  for (const auto& [site, name, launches, bytes, time] : analysis.kernels) {
    summary.kernels.push_back(
        {site, name, launches / ranks, bytes / launches, time / launches, time / ranks});
  }
  for (const auto& [name, cost] : analysis.spans)
    summary.spans.push_back({name, cost.host / ranks, cost.gpu / ranks});
  std::ranges::stable_sort(summary.spans, std::greater(),
                           [](const Summary::Span& span) { return std::max(span.host, span.gpu); });

  const auto& [rank, largest] = *std::ranges::max_element(
      timeline.ranks, {}, [](const auto& entry) { return entry.second.peak_memory; });
  if (largest.peak_memory) summary.peak_memory = {*largest.peak_memory, rank};
  return summary;
}

}  // namespace rankwise::cli
