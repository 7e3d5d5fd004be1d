// Tells `rankwise run` what only the library knows of how a job fails. Under any other launcher,
// these functions do nothing. Only the code that starts a world calls them.

#pragma once

namespace rankwise::detail {

/// Appends "fixed P" to the membership file, for a world that needs all of its ranks. After a loss,
/// `--elastic` then stops the others, even if they still wait for the lost rank to connect.
void announce_fixed_world();

/// Appends this process's number to the blame file, so that an elastic job gets its exit status.
void blame_this_process();

}  // namespace rankwise::detail
