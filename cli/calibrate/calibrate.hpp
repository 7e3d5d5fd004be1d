// `rankwise calibrate` fits the simulator's model of a cluster to measured timings. Only main.cpp
// calls it.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rankwise/cluster.hpp"

namespace rankwise::cli {

/// The arguments of `rankwise calibrate`.
struct Calibration {
  std::vector<std::string> files;
  /// The preset or cluster file to start from. If it is empty, the fit starts from the preset that
  /// predicts the timings best.
  std::string like;
  /// The number of ranks on a node, for files that do not state it.
  std::optional<int> ranks_per_node;
  /// The call that was timed, for logs that do not name it.
  std::string op;
  bool keep_bandwidths = false;
  /// Whether each sweep's error is that of a fit to all the other sweeps.
  bool leave_out = false;
  std::string output;  ///< The cluster file to write, or empty for standard output.
  std::string svg;
  /// The constants of the GPU that the fit leaves as they are.
  std::vector<std::string> keep;
};

/// What the fit of a network, or that of a GPU, gives.
struct CalibratedCluster {
  Cluster cluster;
  std::string summary;  ///< Lines for the user, with the errors of the fit.
  std::string svg;      ///< The plot, if the arguments ask for one.
};

/// Fits a cluster and writes it as JSON. Prints the mean error of each sweep on standard error.
void calibrate(const Calibration& calibration);

}  // namespace rankwise::cli
