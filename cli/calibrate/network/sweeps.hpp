// Compares measured and predicted times for the summary and the plot of `rankwise calibrate`. Only
// calibrate_network.cpp uses it.

#pragma once

#include <string>
#include <vector>

#include "calibrate/network/measurements.hpp"

namespace rankwise::cli {

/// The timings of one kind of call on one number of ranks and nodes, at several sizes.
struct Sweep {
  std::vector<Measurement> rows;
  /// The predicted time of each row, in seconds.
  std::vector<double> predicted;

  int nodes() const { return (rows[0].ranks - 1) / rows[0].ranks_per_node.value() + 1; }
  /// Returns a title such as "allreduce, 16 ranks, 2 nodes".
  std::string title() const;
  /// Returns the mean relative error of the predictions.
  double mean_error() const;
};

/// Returns an SVG with a plot for each sweep, of measured and predicted time against size.
std::string sweeps_svg(const std::vector<Sweep>& sweeps, std::string_view caption);

}  // namespace rankwise::cli
