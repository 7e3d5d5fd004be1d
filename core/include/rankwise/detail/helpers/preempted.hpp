// Lets run() and run_elastic() throw a Preempted that save_if_preempted() did not throw to them.

#pragma once

#include <exception>
#include <string>

namespace rankwise::detail {

/// Returns the Preempted for a process that had no part in the save, such as a waiting newcomer, or
/// for a rank whose function has caught its own.
std::exception_ptr make_preempted(std::string message);

}  // namespace rankwise::detail
