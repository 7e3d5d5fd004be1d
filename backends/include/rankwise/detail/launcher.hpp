#pragma once

#include <functional>
#include <optional>
#include <string>

#include "rankwise/config.hpp"

namespace rankwise::detail {

/// Looks up an environment variable.
using Environment = std::function<std::optional<std::string>(const std::string& name)>;

std::optional<std::string> process_environment(const std::string& name);

/// The config with the launcher's word and the defaults filled in: `backend` and `world_size` are
/// set, and `rank` is if this process plays one rank. Throws a ConfigError where they conflict.
Config resolve(Config config, const Environment& environment = process_environment);

}  // namespace rankwise::detail
