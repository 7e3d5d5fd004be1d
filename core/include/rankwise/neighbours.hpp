#pragma once

// Each of these is at most one send and one receive on the group, and meets its partner in order
// with the pair's other transfers. `out` has the shape, dtype and device of `in`, and may overlap
// it.

#include <optional>
#include <source_location>

#include "rankwise/process_group.hpp"

namespace rankwise {

/// What lies beyond a group's first and last member, in a shift.
enum class Ends {
  Open,  ///< A member with nobody to receive from gets zeros.
  Wrap,  ///< The first member follows the last.
};

/// Passes each member's tensor `by` places on: with 1, it returns the previous member's, and with
/// -1 the next one's.
[[nodiscard]] Tensor shift(const ProcessGroup& group, const Tensor& in, int by,
                           Ends ends = Ends::Open, CallSite site = std::source_location::current());
void shift(const ProcessGroup& group, const Tensor& in, const Tensor& out, int by,
           Ends ends = Ends::Open, CallSite site = std::source_location::current());
[[nodiscard]] CommHandle ishift(const ProcessGroup& group, const Tensor& in, const Tensor& out,
                                int by, Ends ends = Ends::Open,
                                CallSite site = std::source_location::current());

/// The tensor of `partner`, which names this member in turn. A member that is its own partner gets
/// a copy.
[[nodiscard]] Tensor exchange(const ProcessGroup& group, const Tensor& in, int partner,
                              CallSite site = std::source_location::current());
/// A member without a partner sits out: it gets nothing, and need not even call.
[[nodiscard]] std::optional<Tensor> exchange(const ProcessGroup& group, const Tensor& in,
                                             std::optional<int> partner,
                                             CallSite site = std::source_location::current());
/// Without a partner, `out` stays as it was.
void exchange(const ProcessGroup& group, const Tensor& in, const Tensor& out,
              std::optional<int> partner, CallSite site = std::source_location::current());
[[nodiscard]] CommHandle iexchange(const ProcessGroup& group, const Tensor& in, const Tensor& out,
                                   std::optional<int> partner,
                                   CallSite site = std::source_location::current());

}  // namespace rankwise
