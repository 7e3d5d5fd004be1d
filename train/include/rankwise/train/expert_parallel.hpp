// The communication of expert parallelism, which sends each token to the members that hold its
// experts and brings the results back. The model chooses the experts and computes them itself. This
// header is public, and docs/experts.md shows its use. Only one thread at a time may use an object
// and its routings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <source_location>

#include "rankwise/process_group.hpp"

namespace rankwise::detail {
class BufferPool;
class RoutingPlan;
}  // namespace rankwise::detail

namespace rankwise::train {

/// Says where the tokens of one call of ExpertParallel::route() go, and which rows arrive on this
/// member. Keep it from the forward pass to the backward pass. Copies share one state.
class Routing {
 public:
  /// Makes a placeholder with no rows and no experts, which ExpertParallel refuses.
  Routing() = default;

  /// Returns the number of rows that this member's experts get. There is one for each time that a
  /// token of any member has chosen one of them.
  std::int64_t rows() const;
  /// Returns the view of one expert's rows, which may be empty. `local_expert` counts from 0 on
  /// each member. Throws a UsageError unless the member has that expert and `rows` has rows() rows.
  Tensor rows_of(int local_expert, const Tensor& rows) const;

 private:
  friend class ExpertParallel;

  std::shared_ptr<detail::RoutingPlan> plan_;
};

/// Moves tokens between the members of a group and the experts that are shared out among them. The
/// members hold consecutive ranges of experts. Shares are as even as possible, the lower ranks get
/// the larger ones, and a member may have none. No token is dropped, and any count may be 0.
///
/// All members must pass routings from the same call of route(), and agree on the dtype and the
/// shape of a row, or they get a MismatchError. The two tensors of a call have one dtype and device
/// and must not overlap. A wrong tensor is a UsageError. On a GPU, each call is ordered on the
/// current stream. One object can serve all layers that have the same number of experts.
class ExpertParallel {
  using Here = std::source_location;

 public:
  /// Throws a UsageError if `experts` is below 1. It makes no communication call.
  ExpertParallel(ProcessGroup group, int experts);
  ExpertParallel(ExpertParallel&&) = default;
  ExpertParallel& operator=(ExpertParallel&&) = default;

  /// Returns the number, among all experts, of this member's first one.
  int first_expert() const;
  /// Returns how many experts this member has.
  int local_experts() const;

  /// Collective: tells each member how many rows its experts will get. `choices` is an Int32 or
  /// Int64 tensor [tokens, k] on any device, and holds each token's experts, or -1 for none. If it
  /// has no values, as on a GPU under the device "meta", the choices are taken as evenly spread.
  ///
  /// If any member names an expert that does not exist, all throw a UsageError, and the group stays
  /// usable. The host needs the counts, so it waits for the current stream and for the other
  /// members, and a capture into a Graph is a UsageError.
  Routing route(const Tensor& choices, CallSite site = Here::current());

  /// Collective: copies each row of `tokens` [tokens, ...] to the members of its experts, once for
  /// each choice. `rows` [routing.rows(), ...] gets them ordered by local expert, then by source
  /// member, and then by token. It takes any dtype. dispatch() and combine() are each other's
  /// backward pass.
  void dispatch(const Routing& routing, const Tensor& tokens, const Tensor& rows,
                CallSite site = Here::current());
  /// Collective: sets each token to the sum of its rows, which are added in the order of its
  /// choices. A token without an expert becomes 0. It takes floats of 16 bits or more. Those of 16
  /// bits are added in float32, and rounded once.
  void combine(const Routing& routing, const Tensor& rows, const Tensor& tokens,
               CallSite site = Here::current());

  /// Collective: works as dispatch() does, for a tensor [tokens, k, ...] with an entry of its own
  /// for each choice, such as the gates. dispatch_choices() and combine_choices() are each other's
  /// backward pass.
  void dispatch_choices(const Routing& routing, const Tensor& choices, const Tensor& rows,
                        CallSite site = Here::current());
  /// Collective: copies each row back to the entry of its choice in `choices` [tokens, k, ...]. The
  /// entries of the choices that were -1 get bytes of 0. It takes any dtype.
  void combine_choices(const Routing& routing, const Tensor& rows, const Tensor& choices,
                       CallSite site = Here::current());

  /// Returns the peak size in bytes of the object's own buffers. Meta tensors count too.
  std::size_t bytes() const;

 private:
  class Exchange;

  ProcessGroup group_;
  int experts_ = 0;
  std::shared_ptr<detail::BufferPool> row_pool_;
  // Routings hold their buffers for long, so they must not take the large ones of the rows.
  std::shared_ptr<detail::BufferPool> index_pool_;
};

}  // namespace rankwise::train
