// Starts the processes of one attempt at a job, and watches them until all have ended. Only job.cpp
// calls it. It takes over this process's signals and children, and allows no other thread.

#pragma once

#include <functional>
#include <string>
#include <vector>

#include "run/spawn.hpp"

namespace rankwise::cli {

/// The processes to start.
struct Processes {
  std::vector<std::string> command;
  int ranks = 1;
  std::function<Variables(int rank)> variables_of;
  bool prefix_output = false;
  bool simulated = false;  ///< Whether a single process simulates all ranks.
  bool elastic = false;    ///< Whether the others go on when a process ends.
  int max_replacements = 0;
};

struct JobResult {
  /// 0 if all ranks succeeded. Otherwise it is the exit status of the rank that the others blame,
  /// or else of the first rank that failed. Signal N gives 128 + N.
  int status = 0;
  /// Whether the job was interrupted or preempted, so that it must not be restarted.
  bool told_to_end = false;
};

/// Starts the command once for each rank, and returns when all have ended. After one rank fails,
/// the others get a few seconds to report it and are then stopped, unless they have saved after a
/// preemption. In an elastic job, ElasticJob decides instead. SIGINT, SIGTERM, SIGHUP, SIGUSR1 and
/// SIGUSR2 are forwarded to the ranks, and stay blocked in this process afterward. No process that
/// a rank started is left behind.
JobResult supervise(const Processes& processes);

}  // namespace rankwise::cli
