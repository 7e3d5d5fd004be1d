// Implements picture_svg() of output.hpp. Kernels are blue and green, and waits have warm colors.

#include <fmt/format.h>

#include <algorithm>

#include "plan/output/output.hpp"
#include "util/svg.hpp"

namespace rankwise::plan {
namespace {

constexpr double kMargin = 16;
constexpr double kTimeLeft = 380;
constexpr double kTimeWidth = 360;
constexpr double kMemoryLeft = 850;
constexpr double kMemoryWidth = 220;
constexpr double kPictureWidth = 1150;
constexpr double kTop = 64;
constexpr double kRowHeight = 22;
constexpr double kBarHeight = 15;
constexpr double kLegendLine = 17;
constexpr double kLegendColumn = 112;

constexpr std::array<std::string_view, kActivities> kActivityColors = {
    "#2f6db5", "#6fa8dc", "#b7d4ee", "#4a9e8f", "#9ccf8f", "#8c8c8c",
    "#e8862d", "#f4c542", "#8e5fb0", "#e79ab5", "#c8403a", "#d9cdb8"};
constexpr std::array<std::string_view, kMemoryParts + 1> kMemoryColors = {
    "#2f6db5", "#6fa8dc", "#9ccf8f", "#e8862d", "#f4c542", "#d0d0d0"};

/// Stacked bars, one for each layout, with a legend below them.
struct Panel {
  double left;
  double pixels_per_unit;
  int legend_columns;
  std::vector<std::string_view> names;
  std::span<const std::string_view> colors;
  std::vector<bool> is_drawn = std::vector<bool>(names.size());

  /// Returns the right end of the bar.
  double draw_bar(cli::Svg& svg, double y, std::span<const double> parts) {
    double x = left;
    for (std::size_t part = 0; part < parts.size(); ++part) {
      const double width = parts[part] * pixels_per_unit;
      if (width >= 0.2) {
        svg.rectangle(x, y, width, kBarHeight, colors[part]);
        is_drawn[part] = true;
      }
      x += width;
    }
    return x;
  }

  void draw_legend(cli::Svg& svg, double top) const {
    int count = 0;
    for (std::size_t part = 0; part < names.size(); ++part) {
      if (!is_drawn[part]) continue;
      const int line = count / legend_columns;
      const double x = left + count++ % legend_columns * kLegendColumn;
      svg.rectangle(x, top + line * kLegendLine, 10, 10, colors[part]);
      svg.text(x + 14, top + line * kLegendLine + 9, names[part]);
    }
  }
};

/// Draws the cells of the table at the left of the bars.
void draw_cells(cli::Svg& svg, double y, const std::array<std::string, 9>& cells) {
  constexpr std::array<double, 9> kRightEdges = {46, 72, 98, 128, 156, 182, 218, 296, 366};
  for (std::size_t i = 0; i < cells.size(); ++i) svg.text(kRightEdges[i], y, cells[i], "end");
}

}  // namespace

std::string picture_svg(std::string_view title, const Cluster& cluster,
                        std::span<const Prediction> predictions) {
  const auto capacity = static_cast<double>(cluster.gpu.memory);
  double longest = 0;
  double largest = capacity;
  for (const Prediction& one : predictions) {
    longest = std::max(longest, one.time.seconds);
    largest = std::max(largest, one.memory.needed());
  }
  Panel time{kTimeLeft,
             kTimeWidth / longest,
             4,
             {kActivityNames.begin(), kActivityNames.end()},
             kActivityColors};
  std::vector<std::string_view> memory_names(kMemoryPartNames.begin(), kMemoryPartNames.end());
  memory_names.emplace_back("overhead");
  Panel memory{kMemoryLeft, kMemoryWidth / largest, 2, memory_names, kMemoryColors};

  cli::Svg svg;
  svg.text(kMargin, 22, title);
  draw_cells(svg, kTop - 10,
             {"dp", "tp", "pp", "vpp", "cp", "ep", "zero", "micro_batch", "recompute"});
  svg.text(kTimeLeft, kTop - 10, "Time of a step, and utilisation");
  svg.text(kMemoryLeft, kTop - 10,
           fmt::format("Memory of the largest rank; the line is at {:.0f} GiB", capacity / kGiB));
  double y = kTop;
  for (const Prediction& one : predictions) {
    const Layout& layout = one.layout;
    using std::to_string;
    draw_cells(
        svg, y + 11,
        {to_string(layout.dp), to_string(layout.tp), to_string(layout.pp), to_string(layout.vpp),
         to_string(layout.cp), to_string(layout.ep), to_string(layout.zero),
         to_string(layout.micro_batch), std::string(plan::to_string(layout.recompute))});
    svg.text(time.draw_bar(svg, y, one.time.parts) + 5, y + 11,
             fmt::format("{}, {:.1f}%", cli::time_text(one.time.seconds), 100 * one.mfu));
    std::vector<double> bytes(one.memory.parts.begin(), one.memory.parts.end());
    bytes.push_back(one.memory.overhead());
    memory.draw_bar(svg, y, bytes);
    svg.text(kPictureWidth - kMargin, y + 11, cli::bytes_text(one.memory.allocated()), "end",
             one.fits ? "#222" : "#c8403a");
    y += kRowHeight;
  }
  svg.line(fmt::format("{0:.1f},{1} {0:.1f},{2}", kMemoryLeft + capacity * memory.pixels_per_unit,
                       kTop - 4, y - 3),
           "#222");
  time.draw_legend(svg, y + 8);
  memory.draw_legend(svg, y + 8);
  return svg.finish(kPictureWidth, y + 3 * kLegendLine + kMargin);
}

}  // namespace rankwise::plan
