// `rankwise bench` times one kind of call at several sizes, on any backend. Only main.cpp calls it.

#pragma once

#include <optional>
#include <string>
#include <vector>

namespace rankwise::cli {

/// The arguments of `rankwise bench`.
struct Bench {
  std::optional<int> ranks;  ///< The size of the world, for a config that does not state it.
  std::string config_file;
  std::string op = "allreduce";
  std::vector<std::string> sizes{"8", "1KiB", "64KiB", "1MiB", "16MiB"};
  bool csv = false;
  bool json = false;
};

/// Starts the configured world, and times the call on all of its ranks. Rank 0 prints one line for
/// each size, or one JSON document at the end. On the simulator, the times are predictions.
void run_bench(const Bench& bench);

}  // namespace rankwise::cli
