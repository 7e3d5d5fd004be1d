// `rankwise plan` predicts the step time and the memory of a transformer's layouts. Only main.cpp
// calls it.

#pragma once

#include <string>

#include "plan/layout.hpp"

namespace rankwise::cli {

/// The arguments of `rankwise plan`.
struct Plan {
  std::string model;
  std::string cluster;
  int gpus = 1;
  int seq = 1;
  int batch = 1;
  plan::Constraints fixed;  ///< Its `recompute` is set from the text below.
  std::string recompute;
  std::string sequence_parallel = "on";
  std::string attention = "flash";
  std::string overlap = "on";
  std::string modules = "fused";
  bool csv = false;
  bool json = false;
  std::string trace;
  std::string svg;
};

/// Prints the best layouts, and writes the files that the arguments name.
void run_plan(const Plan& arguments);

}  // namespace rankwise::cli
