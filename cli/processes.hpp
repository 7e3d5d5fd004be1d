#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace rankwise::cli {

/// Changes to the environment. One without a value is removed.
using Variables = std::map<std::string, std::optional<std::string>>;

/// Starts `command` once for each rank, and returns when all have ended: 0, or the status of the
/// first that failed (128 + N for signal N). After a failure, the others have a moment to report it
/// and are then stopped. SIGINT, SIGTERM and SIGHUP are passed on, and no rank outlives this
/// process.
int supervise(const std::vector<std::string>& command, int ranks,
              const std::function<Variables(int rank)>& variables_of);

}  // namespace rankwise::cli
