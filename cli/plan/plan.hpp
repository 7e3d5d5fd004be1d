// `rankwise plan` predicts the step time and the memory of a transformer's layouts. Only main.cpp
// calls it.

#pragma once

#include <optional>
#include <string>

namespace rankwise::cli {

/// The arguments of `rankwise plan`. The parts of a layout that are empty are searched.
struct Plan {
  std::string model;
  std::string cluster;
  int gpus = 1;
  int seq = 1;
  int batch = 1;
  std::optional<int> micro_batch;
  std::optional<int> tp;
  std::optional<int> pp;
  std::optional<int> vpp;
  std::optional<int> cp;
  std::optional<int> ep;
  std::optional<int> zero;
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
