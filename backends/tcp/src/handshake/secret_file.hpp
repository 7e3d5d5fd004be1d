// This header reads the user's own secret, which a job uses if RANKWISE_SECRET is not set. The
// bootstrap and the members of an elastic job use it.

#pragma once

#include <string>

#include "rankwise/detail/config/launcher.hpp"

namespace rankwise::tcp {

/// Returns the text of ~/.config/rankwise/secret, and makes that file if there is none. Any number
/// of processes may call it at once, also on hosts that share the folder, and all get the same
/// text. It throws a ConfigError if the file cannot be made or read, or if another user has access.
std::string read_secret_file(const detail::Environment& environment = detail::process_environment);

}  // namespace rankwise::tcp
