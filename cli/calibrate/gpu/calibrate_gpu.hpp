// The part of `rankwise calibrate` that fits a GPU. Only calibrate.cpp and tests call it.

#pragma once

#include "calibrate/calibrate.hpp"

namespace rankwise::cli {

/// Returns whether the files time a GPU's operators, and not calls between ranks. It looks only at
/// how they begin. Throws a UsageError if there are both kinds, or if a file is compressed.
bool measures_a_gpu(const std::vector<std::string>& files);

/// Fits the cluster's GPU to timings of operators.
CalibratedCluster calibrate_gpu(const Calibration& calibration);

}  // namespace rankwise::cli
