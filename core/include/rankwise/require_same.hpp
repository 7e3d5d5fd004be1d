#pragma once

#include <source_location>

#include "rankwise/process_group.hpp"

namespace rankwise {

/// Collective: checks that all members hold the same dtype, shape and bits. If not, it throws one
/// MismatchError on all of them, which names the ranks that differ from the most common replica and
/// the first index at which each does. The group stays usable.
///
/// While they agree, it costs a 64-bit hash of the tensor and one allreduce of 32 bytes.
void require_same(const ProcessGroup& group, const Tensor& tensor,
                  CallSite site = std::source_location::current());

}  // namespace rankwise
