// The part of `rankwise calibrate` that fits a network. Only calibrate.cpp calls it.

#pragma once

#include "calibrate/calibrate.hpp"

namespace rankwise::cli {

/// Fits the cluster's network to timings of calls.
CalibratedCluster calibrate_network(const Calibration& calibration);

}  // namespace rankwise::cli
