// Computes the errors of sweeps, and draws them as a grid of log-log plots.

#include "calibrate/network/sweeps.hpp"

#include <algorithm>
#include <cmath>

#include "util/svg.hpp"

namespace rankwise::cli {
namespace {

constexpr int kColumns = 4;
constexpr double kPanelWidth = 250;
constexpr double kPanelHeight = 170;

/// A logarithmic axis. It maps the values from base^low to base^high onto the pixels between `from`
/// and `to`.
struct Axis {
  double base;
  double low;
  double high;
  double from;
  double to;

  static Axis over(const std::vector<double>& values, double base, double from, double to) {
    const auto [least, most] = std::ranges::minmax(values);
    const double low = std::floor(std::log(least) / std::log(base));
    return {base, low, std::max(std::ceil(std::log(most) / std::log(base)), low + 1), from, to};
  }
  double at(double value) const {
    return from + (std::log(value) / std::log(base) - low) / (high - low) * (to - from);
  }
  std::vector<double> ticks(int most) const {
    std::vector<double> values;
    const int step = static_cast<int>(high - low) / most + 1;
    for (int power = static_cast<int>(low); power <= high; power += step)
      values.push_back(std::pow(base, power));
    return values;
  }
};

/// Drops the decimals, so that "1.00 ms" becomes "1 ms".
std::string round_text(std::string text) {
  const std::size_t point = text.find('.');
  return point == std::string::npos ? text : text.erase(point, text.find(' ') - point);
}

void draw(const Sweep& sweep, double left, double top, Svg& svg) {
  std::vector<double> sizes;
  std::vector<double> times;
  for (std::size_t i = 0; i < sweep.rows.size(); ++i) {
    sizes.push_back(std::max(sweep.rows[i].bytes, 1.0));
    times.insert(times.end(), {sweep.rows[i].seconds, std::max(sweep.predicted[i], 1e-9)});
  }
  const Axis x = Axis::over(sizes, 32, left + 48, left + kPanelWidth - 18);
  const Axis y = Axis::over(times, 10, top + kPanelHeight - 28, top + 22);
  svg.text(left + 8, top + 12, fmt::format("{}: {:.1f}%", sweep.title(), 100 * sweep.mean_error()));
  for (const double size : x.ticks(4)) {
    svg.rectangle(x.at(size), y.to, 1, y.from - y.to, "#e4e4e4");
    svg.text(x.at(size), y.from + 13, round_text(bytes_text(size)), "middle", "#666");
  }
  for (const double time : y.ticks(6)) {
    svg.rectangle(x.from, y.at(time), x.to - x.from, 1, "#e4e4e4");
    svg.text(x.from - 4, y.at(time) + 4, round_text(time_text(time)), "end", "#666");
  }
  std::string points;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    svg.dot(x.at(sizes[i]), y.at(times[2 * i]), "#d95f02");
    points += fmt::format("{:.1f},{:.1f} ", x.at(sizes[i]), y.at(times[2 * i + 1]));
  }
  svg.line(points, "#1f5fa8");
}

}  // namespace

std::string Sweep::title() const {
  return fmt::format("{}, {} ranks, {} node{}", op_name(rows[0].kind), rows[0].ranks, nodes(),
                     nodes() == 1 ? "" : "s");
}

double Sweep::mean_error() const {
  double sum = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) sum += std::abs(predicted[i] / rows[i].seconds - 1);
  return sum / static_cast<double>(rows.size());
}

std::string sweeps_svg(const std::vector<Sweep>& sweeps, std::string_view caption) {
  Svg svg;
  svg.text(8, 16, caption);
  int count = 0;
  for (const Sweep& sweep : sweeps) {
    const auto [row, column] = std::div(count++, kColumns);
    draw(sweep, column * kPanelWidth, 28 + row * kPanelHeight, svg);
  }
  const int rows = (count + kColumns - 1) / kColumns;
  return svg.finish(kColumns * kPanelWidth, 28 + rows * kPanelHeight);
}

}  // namespace rankwise::cli
