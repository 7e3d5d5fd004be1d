// Implements calibrate_network.hpp. It reads the files, chooses the cluster to start from, runs the
// fit, and groups the timings into sweeps to report the errors.

#include "calibrate/network/calibrate_network.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "calibrate/network/fit.hpp"
#include "calibrate/network/sweeps.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/errors.hpp"
#include "util/files.hpp"
#include "util/text.hpp"

namespace rankwise::cli {
namespace {

using Rows = std::vector<Measurement>;

Rows read_all(const Calibration& calibration) {
  const std::optional<CallKind> op = parse_op(calibration.op);
  if (!op && !calibration.op.empty()) {
    throw UsageError(fmt::format("--op is {}, but must be a collective's name, or sendrecv",
                                 detail::quote(calibration.op)));
  }
  Rows rows;
  for (const std::string& file : calibration.files) {
    const auto warn = [&](const std::string& text) {
      print_note(fmt::format("warning: {}: {}", file, text));
    };
    for (Measurement& row : read_measurements(file, op, warn)) {
      if (!row.ranks_per_node) row.ranks_per_node = calibration.ranks_per_node;
      rows.push_back(row);
    }
    require_few_timings(rows.size());
  }
  return rows;
}

/// Returns the cluster that the fit starts from, and its name. If `like` is empty, that is the
/// preset whose predictions are nearest to the rows. Of presets that differ only in their GPU, it
/// is the first.
std::pair<Cluster, std::string> starting_point(const std::string& like, const Rows& rows) {
  const std::vector<std::string> presets = Cluster::presets();
  if (!like.empty()) return {Cluster::named(like), like};
  const bool on_nccl = std::ranges::any_of(rows, &Measurement::on_nccl);
  const auto distance = [&](const std::string& name) {
    const Cluster cluster = Cluster::preset(name);
    if (on_nccl && cluster.algorithms != Cluster::Algorithms::Nccl) return HUGE_VAL;
    const std::vector<double> predicted = predict(cluster, rows);
    double sum = 0;
    for (std::size_t i = 0; i < rows.size(); ++i)
      sum += std::abs(std::log(predicted[i] / rows[i].seconds));
    return sum;
  };
  const std::string& nearest = *std::ranges::min_element(presets, {}, distance);
  return {Cluster::preset(nearest), nearest};
}

std::vector<Sweep> sweeps_of(Rows rows) {
  std::ranges::stable_sort(rows, {}, &Measurement::bytes);
  std::map<std::tuple<int, int, CallKind>, Sweep> by_call;
  for (const Measurement& row : rows) {
    const int per_node = std::min(row.ranks_per_node.value(), row.ranks);
    by_call[{(row.ranks - 1) / per_node, row.ranks, row.kind}].rows.push_back(row);
  }
  std::vector<Sweep> sweeps;
  sweeps.reserve(by_call.size());
  for (auto& [call, sweep] : by_call) sweeps.push_back(std::move(sweep));
  return sweeps;
}

Rows rows_without(const Sweep& left_out, const std::vector<Sweep>& sweeps) {
  Rows rows;
  for (const Sweep& sweep : sweeps) {
    if (&sweep != &left_out) rows.insert(rows.end(), sweep.rows.begin(), sweep.rows.end());
  }
  return rows;
}

std::string errors_text(const std::vector<Sweep>& sweeps) {
  std::vector<std::vector<std::string>> table;
  std::map<bool, std::pair<double, std::size_t>> totals;
  const auto add = [&](std::string title, double error, std::size_t count) {
    table.push_back(
        {std::move(title), fmt::format("{} timings", count), fmt::format("{:.1f}%", 100 * error)});
  };
  for (const Sweep& sweep : sweeps) {
    add(sweep.title(), sweep.mean_error(), sweep.rows.size());
    auto& [sum, count] = totals[sweep.nodes() > 1];
    sum += sweep.mean_error() * static_cast<double>(sweep.rows.size());
    count += sweep.rows.size();
  }
  for (const auto& [spans, total] : totals) {
    add(spans ? "all across nodes" : "all on one node",
        total.first / static_cast<double>(total.second), total.second);
  }
  return table_text(table, "<>>");
}

}  // namespace

CalibratedCluster calibrate_network(const Calibration& calibration) {
  if (!calibration.keep.empty())
    throw UsageError("--keep is for timings of a GPU, and not of a network");
  Rows rows = read_all(calibration);
  auto [like, like_name] = starting_point(calibration.like, rows);
  like.ranks_per_node = calibration.ranks_per_node.value_or(like.ranks_per_node);
  int most_per_node = 1;
  bool spans_nodes = false;
  for (Measurement& row : rows) {
    row.ranks_per_node = row.ranks_per_node.value_or(like.ranks_per_node);
    most_per_node = std::max(most_per_node, std::min(*row.ranks_per_node, row.ranks));
    spans_nodes = spans_nodes || row.ranks > *row.ranks_per_node;
  }
  // A run that uses only a part of one node does not show how many ranks a node has.
  if (spans_nodes || most_per_node > like.ranks_per_node)
    like.ranks_per_node = calibration.ranks_per_node.value_or(most_per_node);

  std::vector<Sweep> sweeps = sweeps_of(rows);
  Cluster fitted = fit(like, rows, calibration.keep_bandwidths);
  if (calibration.like.empty() || std::ranges::count(Cluster::presets(), like_name) > 0)
    fitted.about = fmt::format("Fitted to {} timings, from the preset {}.", rows.size(), like_name);
  for (Sweep& sweep : sweeps) {
    sweep.predicted = predict(
        calibration.leave_out ? fit(like, rows_without(sweep, sweeps), calibration.keep_bandwidths)
                              : fitted,
        sweep.rows);
  }

  const std::string_view basis = calibration.leave_out ? "a fit without that sweep" : "the fit";
  const std::string caption = fmt::format(
      "Time against size: measured (dots), predicted by {} (line), and the mean error", basis);
  return {fitted,
          fmt::format("Started from {}, with {} ranks on a node. The mean error of {}:\n{}",
                      like_name, like.ranks_per_node, basis, errors_text(sweeps)),
          calibration.svg.empty() ? "" : sweeps_svg(sweeps, caption)};
}

}  // namespace rankwise::cli
