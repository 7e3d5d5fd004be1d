// Implements `rankwise calibrate`. It chooses the fit that the files are for, and writes its
// result.

#include "calibrate/calibrate.hpp"

#include <cstdio>

#include "calibrate/gpu/calibrate_gpu.hpp"
#include "calibrate/network/calibrate_network.hpp"
#include "util/files.hpp"

namespace rankwise::cli {

void calibrate(const Calibration& calibration) {
  require_no_overwrite(calibration.output, calibration.files);
  require_no_overwrite(calibration.svg, calibration.files);
  require_no_overwrite(calibration.svg, {calibration.output, calibration.like});
  const auto [cluster, summary, svg] = measures_a_gpu(calibration.files)
                                           ? calibrate_gpu(calibration)
                                           : calibrate_network(calibration);
  const std::string json = cluster.to_json() + "\n";
  calibration.output.empty() ? print(json) : write_file(calibration.output, json);
  if (!calibration.svg.empty()) write_file(calibration.svg, svg);
  std::fputs(summary.c_str(), stderr);
}

}  // namespace rankwise::cli
