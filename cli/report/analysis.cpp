// Splits each rank's time into compute, exposed and hidden communication, and attributes each wait
// to a call site and to the rank that arrived last. It never compares the clocks of two ranks.

#include "report/analysis.hpp"

#include <algorithm>
#include <unordered_map>

#include "report/exposure.hpp"

namespace rankwise::cli {
namespace {

/// A straggler is named only if late ranks cost the others at least this share of the total time.
constexpr double kMinStragglerShare = 0.02;

/// The member that arrived last at a match. It is the one that waited least, so finding it needs no
/// common clock.
struct LastArrival {
  int rank;
  const TracedCall* call;
};

class Analyser {
 public:
  explicit Analyser(const Timeline& timeline) {
    for (const auto& [rank, own] : timeline.ranks) {
      for (const TracedCall& call : own.calls) {
        LastArrival& last =
            last_arrivals_.try_emplace(call.match_id, LastArrival{rank, &call}).first->second;
        if (call.waiting < last.call->waiting) last = {rank, &call};
      }
    }
    for (const auto& [rank, own] : timeline.ranks) {
      add_calls(rank, own);
      if (timeline.has_virtual_gpus) add_idle_time(rank, own, timeline.time);
      add_kernels(own);
      add_spans(own);
    }
  }

  Analysis finish() {
    for (auto& [key, site] : sites_) analysis_.sites.push_back(std::move(site));
    std::ranges::stable_sort(analysis_.sites, std::greater(), [](const SiteCost& site) {
      return std::pair(site.breakdown.exposed(), site.breakdown.hidden);
    });
    for (auto& [key, kernel] : kernels_) analysis_.kernels.push_back(std::move(kernel));
    std::ranges::stable_sort(analysis_.kernels, std::greater(), &KernelCost::time);
    analysis_.straggler = find_straggler();
    return std::move(analysis_);
  }

 private:
  SiteCost& site_of(const TracedCall& call) {
    return sites_.try_emplace({call.site, call.name}, SiteCost{call.site, call.name}).first->second;
  }

  void add_calls(int rank, const RankTimeline& own) {
    const std::vector<Exposure> exposures = exposures_of(own);
    const IntervalSet blocked = union_of(exposures, &Exposure::time);
    const IntervalSet moving = union_of(own.calls, &TracedCall::moving);
    TimeBreakdown& breakdown = analysis_.ranks[rank];
    for (const TracedCall& call : own.calls) {
      SiteCost& site = site_of(call);
      site.calls += 1;
      site.bytes += call.bytes;
      site.breakdown.hidden +=
          std::max(call.moving().length() - blocked.within(call.moving()), 0.0);
      site.algorithms[call.algorithm] += call.moving().length();
      if (!call.tensor.empty()) site.tensors.insert(call.tensor);
    }
    for (const auto& [time, call] : exposures) {
      const double moved = std::min(moving.within(time), time.length());
      breakdown.moving += moved;
      breakdown.waiting += time.length() - moved;
      if (call == nullptr) continue;
      site_of(*call).breakdown.moving += moved;
      site_of(*call).breakdown.waiting += time.length() - moved;
      attribute_delay(rank, *call, time);
    }
    breakdown.hidden = std::max(moving.length() - breakdown.moving, 0.0);
    breakdown.compute = own.runs_ahead ? compute_of(own).length()
                                       : std::max(own.lifetime.length() - breakdown.exposed(), 0.0);
  }

  /// A GPU whose rank has ended is idle until the run ends. But if the rank's trace stops early,
  /// nothing is known of the time after that.
  void add_idle_time(int rank, const RankTimeline& own, Interval run) {
    const Interval known = own.closed && !own.truncated ? run : own.lifetime;
    TimeBreakdown& breakdown = analysis_.ranks[rank];
    breakdown.idle = std::max(known.length() - breakdown.compute - breakdown.exposed(), 0.0);
  }

  void add_kernels(const RankTimeline& own) {
    for (const auto& [time, name, site, bytes] : own.kernels) {
      KernelCost& cost = kernels_.try_emplace({site, name}, KernelCost{site, name}).first->second;
      cost.launches += 1;
      cost.bytes += bytes;
      cost.time += time.length();
    }
  }

  void add_spans(const RankTimeline& own) {
    for (const auto& [time, name] : own.spans) analysis_.spans[name].host += time.length();
    std::map<std::string, std::vector<Interval>> on_streams;
    for (const auto& [time, name] : own.stream_spans) on_streams[name].push_back(time);
    for (auto& [name, times] : on_streams)
      analysis_.spans[name].gpu += IntervalSet(std::move(times)).length();
  }

  void attribute_delay(int rank, const TracedCall& call, Interval blocked) {
    const LastArrival& last = last_arrivals_.at(call.match_id);
    const double arrival = call.moving().begin - last.call->waiting;
    const double lost = std::min(arrival, blocked.end) - blocked.begin;
    if (last.rank == rank || lost <= 0 || call.failed) return;
    delay_caused_[last.rank][last.call->site] += lost;
    delay_incurred_[rank] += lost;
  }

  /// A rank may be late only because it had to wait itself, so ranks that waited much are not
  /// candidates. If all ranks wait about equally, there is no straggler.
  std::optional<Straggler> find_straggler() {
    double total_delay = 0;
    for (const auto& [rank, time] : delay_incurred_) total_delay += time;
    if (total_delay < kMinStragglerShare * analysis_.total_time()) return std::nullopt;

    const double mean_delay = total_delay / static_cast<double>(analysis_.ranks.size());
    std::optional<Straggler> found;
    for (const auto& [rank, by_site] : delay_caused_) {
      double cost = 0;
      for (const auto& [site, time] : by_site) cost += time;
      if (delay_incurred_[rank] > mean_delay / 2 || (found && cost <= found->cost)) continue;
      const auto time_of = [](const auto& entry) { return entry.second; };
      found = {rank, cost, std::ranges::max_element(by_site, {}, time_of)->first};
    }
    return found;
  }

  Analysis analysis_;
  std::unordered_map<std::string_view, LastArrival> last_arrivals_;
  std::map<std::pair<std::string, std::string>, SiteCost> sites_;
  std::map<std::pair<std::string, std::string>, KernelCost> kernels_;
  std::map<int, std::map<std::string, double>> delay_caused_;
  std::map<int, double> delay_incurred_;
};

}  // namespace

Analysis analyse(const Timeline& timeline) { return Analyser(timeline).finish(); }

}  // namespace rankwise::cli
