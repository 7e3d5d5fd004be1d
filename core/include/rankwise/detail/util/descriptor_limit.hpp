// This header raises the process's limit on file descriptors, before a job opens its sockets or
// pipes. Any thread may call it.

#pragma once

#include <sys/resource.h>

#include <cstdint>

namespace rankwise::detail {

/// Raises the soft limit on file descriptors to the hard one, unless `needed` more leave the
/// program half of it free. Returns the limit that then holds.
rlim_t raise_descriptor_limit(std::int64_t needed);

}  // namespace rankwise::detail
