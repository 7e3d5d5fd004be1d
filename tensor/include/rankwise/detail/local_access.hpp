// Lets library code, such as an optimizer, declare that it is about to read or write a tensor
// itself. On the simulator, that is checked against the calls that the rank has not waited for.

#pragma once

#include <atomic>
#include <string_view>

#include "rankwise/call_site.hpp"
#include "rankwise/tensor.hpp"

namespace rankwise::detail {

using AccessCheck = void (*)(const Tensor& tensor, bool written, std::string_view what,
                             const CallSite& site);
/// Core sets this to its check when it starts the first simulated rank.
inline std::atomic<AccessCheck> access_check = nullptr;

/// Throws a RaceError with both source lines if a call in flight writes any of the tensor's memory.
/// `what` names the function that the program called at `site`, such as "AdamW::step". The error
/// does not end the world by itself, so check all tensors before you change any.
///
/// The calls are those of the rank whose this_rank::Scope the thread is in, or else those of all
/// simulated ranks of the process. For empty and meta tensors, this does nothing.
inline void check_local_read(const Tensor& tensor, std::string_view what, const CallSite& site) {
  if (const AccessCheck check = access_check) check(tensor, /*written=*/false, what, site);
}

/// Does the same for a write, which also conflicts with a call that only reads the memory.
inline void check_local_write(const Tensor& tensor, std::string_view what, const CallSite& site) {
  if (const AccessCheck check = access_check) check(tensor, /*written=*/true, what, site);
}

}  // namespace rankwise::detail
