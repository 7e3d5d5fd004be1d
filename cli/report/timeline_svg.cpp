// Draws a timeline for `rankwise report --svg`. Each rank has two strips, one for whether it
// computes and one for what its calls do. They are painted pixel by pixel, so the size of the
// picture does not grow with the trace.

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "report/exposure.hpp"
#include "report/timeline.hpp"
#include "util/svg.hpp"

namespace rankwise::cli {
namespace {

constexpr int kPixels = 900;
constexpr double kLeft = 70;
constexpr double kTop = 48;
constexpr double kStripHeight = 14;
constexpr double kRowHeight = 2 * kStripHeight + 8;
constexpr double kLetterWidth = 6.5;
constexpr std::size_t kMaxRanksShown = 32;

constexpr std::string_view kComputeColor = "#b7e1b0";
constexpr std::string_view kBlockedColor = "#f4a582";
constexpr std::string_view kIdleColor = "#c9c9c9";
constexpr std::string_view kWaitingColor = "#dfe6ee";
constexpr std::string_view kMovingColor = "#2f6db5";

/// The spans of a host that runs ahead are not where its compute is. So a GPU's compute is labelled
/// with the spans on its streams, or else with its kernels.
std::vector<TracedSpan> compute_labels(const RankTimeline& rank) {
  if (rank.kernels.empty()) return rank.spans;
  if (!rank.stream_spans.empty()) return rank.stream_spans;
  std::vector<TracedSpan> labels;
  labels.reserve(rank.kernels.size());
  for (const TracedKernel& kernel : rank.kernels) labels.push_back({kernel.time, kernel.name});
  return labels;
}

class Painter {
 public:
  explicit Painter(Interval whole) : whole_{whole.begin, std::max(whole.end, whole.begin + 1e-9)} {}

  double pixel(double time) const {
    return std::clamp((time - whole_.begin) / whole_.length(), 0.0, 1.0) * kPixels;
  }

  /// Paints the intervals on one strip. If they cover only a fraction of a pixel's time, that pixel
  /// gets a bar with the same fraction of the strip's height.
  void paint(const std::vector<Interval>& intervals, double top, std::string_view color) {
    std::array<double, kPixels + 1> covered{};
    for (const Interval& interval : intervals) {
      const double from = pixel(interval.begin);
      const double to = pixel(interval.end);
      for (auto x = static_cast<int>(from); x < to; ++x)
        covered[x] += std::min(to, x + 1.0) - std::max<double>(from, x);
    }
    const auto height = [&](int x) { return std::round(std::min(covered[x], 1.0) * kStripHeight); };
    for (int x = 0, end = 1; x < kPixels; x = end++) {
      while (end < kPixels && height(end) == height(x)) ++end;
      if (height(x) > 0)
        svg.rectangle(kLeft + x, top + kStripHeight - height(x), end - x, height(x), color);
    }
  }

  /// Draws each label that fits within its interval and overlaps no other label. The labels of the
  /// shortest intervals are placed first.
  void label(std::vector<TracedSpan> labels, double top, std::string_view color) {
    std::ranges::stable_sort(labels, {}, [](const TracedSpan& span) { return span.time.length(); });
    std::vector<Interval> taken;
    for (const auto& [time, name] : labels) {
      const double from = pixel(time.begin);
      const Interval place{from, from + 4 + kLetterWidth * static_cast<double>(name.size())};
      const auto collides = [&](Interval other) {
        return place.begin < other.end && other.begin < place.end;
      };
      if (place.end > pixel(time.end) || std::ranges::any_of(taken, collides)) continue;
      taken.push_back(place);
      svg.rectangle(kLeft + from, top, 1, kStripHeight, "white");
      svg.text(kLeft + from + 3, top + kStripHeight - 3, name, "start", color);
    }
  }

  void draw_rank(const RankTimeline& rank, double top, bool has_virtual_gpu) {
    std::vector<Interval> blocked;
    std::vector<Interval> open;
    std::vector<Interval> moving;
    std::vector<TracedSpan> names;
    for (const Exposure& exposure : exposures_of(rank)) blocked.push_back(exposure.time);
    for (const TracedCall& call : rank.calls) {
      open.push_back(call.time);
      moving.push_back(call.moving());
      names.push_back({call.moving(), call.tensor.empty() ? call.name : call.tensor});
    }
    std::vector<Interval> busy{rank.lifetime};
    if (has_virtual_gpu && rank.runs_ahead) {
      paint({rank.closed && !rank.truncated ? whole_ : rank.lifetime}, top, kIdleColor);
      busy = compute_of(rank).intervals();
      busy.insert(busy.end(), blocked.begin(), blocked.end());
    }
    paint(busy, top, kComputeColor);
    paint(blocked, top, kBlockedColor);
    label(compute_labels(rank), top, "#222");
    paint(open, top + kStripHeight, kWaitingColor);
    paint(moving, top + kStripHeight, kMovingColor);
    label(std::move(names), top + kStripHeight, "white");
  }

  void draw_axis(double bottom) {
    const double decade = std::pow(10, std::floor(std::log10(whole_.length() / 4)));
    const double leading = whole_.length() / 4 / decade;
    const double step = std::max(decade * (leading >= 5 ? 5 : leading >= 2 ? 2 : 1), 1e-9);
    for (int tick = 0; tick * step <= whole_.length(); ++tick) {
      const double x = kLeft + pixel(whole_.begin + tick * step);
      svg.rectangle(x, kTop - 6, 1, bottom - kTop + 6, "#ddd");
      svg.text(x, kTop - 10, tick == 0 ? "0" : time_text(tick * step), "middle", "#666");
    }
  }

  void draw_legend(bool runs_ahead, bool has_virtual_gpus) {
    double x = kLeft;
    for (const auto& [color, meaning] :
         {std::pair{kComputeColor, runs_ahead ? "rank computes" : "program computes"},
          {kBlockedColor, runs_ahead ? "call is exposed" : "program is blocked"},
          {kWaitingColor, "call waits"},
          {kMovingColor, "call moves data"},
          {kIdleColor, "GPU is idle"}}) {
      if (color == kIdleColor && !has_virtual_gpus) continue;
      svg.rectangle(x, 7, kStripHeight, kStripHeight - 2, color);
      svg.text(x + kStripHeight + 5, 17, meaning);
      x += 150;
    }
  }

  Svg svg;

 private:
  Interval whole_;
};

}  // namespace

std::string timeline_svg(const Timeline& timeline, std::optional<int> straggler) {
  std::set<int> shown;
  if (straggler) shown.insert(*straggler);
  const std::size_t stride = (timeline.ranks.size() + kMaxRanksShown - 1) / kMaxRanksShown;
  std::size_t index = 0;
  for (const auto& [rank, own] : timeline.ranks) {
    if (index++ % stride == 0) shown.insert(rank);
  }

  Painter painter(timeline.time);
  const double bottom = kTop + kRowHeight * static_cast<double>(shown.size());
  painter.draw_legend(
      std::ranges::any_of(timeline.ranks,
                          [](const auto& entry) { return entry.second.runs_ahead; }),
      timeline.has_virtual_gpus);
  painter.draw_axis(bottom - 4);
  if (shown.size() < timeline.ranks.size()) {
    painter.svg.text(kLeft + kPixels, 17,
                     fmt::format("{} of {} ranks", shown.size(), timeline.ranks.size()), "end");
  }
  double top = kTop;
  for (const int rank : shown) {
    painter.svg.text(kLeft - 6, top + kStripHeight - 3, fmt::format("rank {}", rank), "end");
    if (rank == straggler)
      painter.svg.text(kLeft - 6, top + 2 * kStripHeight - 3, "straggler", "end", "#b2182b");
    painter.draw_rank(timeline.ranks.at(rank), top, timeline.has_virtual_gpus);
    top += kRowHeight;
  }
  return painter.svg.finish(kLeft + kPixels + 30, bottom);
}

}  // namespace rankwise::cli
