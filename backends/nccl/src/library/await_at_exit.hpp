// This header lets the aborts of communicators end before the process does. The watchdog uses it.

#pragma once

#include <future>
#include <vector>

namespace rankwise::nccl {

/// Makes exit() wait a few seconds for those of the aborts that have not ended.
///
/// exit() shuts down CUDA and destroys NCCL's static objects, and an abort that uses them meanwhile
/// crashes the process. One that outlasts the wait is blocked by a frozen peer, or by a graph that
/// still exists.
void await_at_exit(std::vector<std::future<void>> aborts);

}  // namespace rankwise::nccl
