// Predicts the time of measured calls with the simulator's cost model, and fits a cluster's
// constants to the measurements. `rankwise calibrate` and its tests use it.

#pragma once

#include <span>
#include <vector>

#include "calibrate/network/measurements.hpp"
#include "rankwise/cluster.hpp"

namespace rankwise::cli {

/// Returns the time, in seconds, that the simulator gives for each row's call on `cluster`.
std::vector<double> predict(const Cluster& cluster, std::span<const Measurement> rows);

/// Starts from `like`, and returns the cluster that predicts the rows with the least mean relative
/// error. Constants that the rows barely constrain stay near their values in `like`. With
/// `keep_bandwidths`, the bandwidths are not fitted.
Cluster fit(const Cluster& like, std::span<const Measurement> rows, bool keep_bandwidths);

}  // namespace rankwise::cli
