// `rankwise run` starts the ranks of a program on this host, as torchrun does. Only main.cpp calls
// it, and the process must have only one thread.

#pragma once

#include <optional>
#include <string>
#include <vector>

namespace rankwise::cli {

/// The arguments of `rankwise run`.
struct Job {
  std::optional<int> ranks;
  std::string config_file;
  int max_restarts = 0;
  bool elastic = false;
  bool prefix_output = false;
  std::vector<std::string> command;
};

/// Runs the job until it ends, restarting it after a failure up to `max_restarts` times. An elastic
/// job replaces that many processes instead. Returns the exit status for `rankwise run`.
int run_job(const Job& job);

}  // namespace rankwise::cli
