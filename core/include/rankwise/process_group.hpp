#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <utility>
#include <vector>

#include "rankwise/call_site.hpp"
#include "rankwise/comm_handle.hpp"
#include "rankwise/tensor.hpp"

namespace rankwise {

class ProcessGroup;

namespace detail {
class Member;
const std::shared_ptr<Member>& member_of(const ProcessGroup& group);
ProcessGroup group_of(std::shared_ptr<Member> member);
}  // namespace detail

/// A count of rows (entries along dimension 0) for each member of a group.
using Rows = std::vector<std::int64_t>;

/// A set of ranks that communicate, from run(), Process or split(). Copies name the same group, and
/// rank arguments count within it.
///
/// All members make a group's collectives in the same order, and agree on op, root, dtype, shape
/// and tensor name. Each `iname` starts `name` in the background; until the handle has been
/// waited for, its inputs may only be read, and its outputs not even that. A call on CUDA tensors
/// starts after the work so far of their GPU's current stream (see stream.hpp).
class ProcessGroup {
  using Here = std::source_location;

 public:
  /// This member's, from 0 to size() - 1.
  int rank() const;
  /// The number of members.
  int size() const;
  /// A member's rank in the world, and back. A rank that is no member has none.
  int global_rank(int group_rank) const;
  std::optional<int> group_rank(int global_rank) const;
  /// As errors and traces show it. The first group is "world".
  const std::string& name() const;
  /// Where this rank should allocate.
  Device device() const;

  /// The same group, whose calls start after what `event` has recorded when they are made, in place
  /// of the current stream's work: `group.after(event).iallreduce(data)`.
  [[nodiscard]] ProcessGroup after(const Event& event) const;

  /// Every member's `data` becomes the fold of them all.
  void allreduce(const Tensor& data, ReduceOp op = ReduceOp::Sum,
                 CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle iallreduce(const Tensor& data, ReduceOp op = ReduceOp::Sum,
                                      CallSite site = Here::current()) const;

  /// The root's `data` becomes the fold of them all; the others' stays as it was.
  void reduce(const Tensor& data, ReduceOp op, int root, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ireduce(const Tensor& data, ReduceOp op, int root,
                                   CallSite site = Here::current()) const;

  /// Every member's `data` becomes the root's.
  void broadcast(const Tensor& data, int root, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ibroadcast(const Tensor& data, int root,
                                      CallSite site = Here::current()) const;

  /// All members' `in`, stacked: [size, ...in.shape].
  Tensor allgather(const Tensor& in, CallSite site = Here::current()) const;
  /// `out` is stacked or concatenated. `in` may be this member's own slot of it.
  void allgather(const Tensor& in, const Tensor& out, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle iallgather(const Tensor& in, const Tensor& out,
                                      CallSite site = Here::current()) const;
  /// Uneven: member r brings `rows[r]` rows, and `out` is their concatenation.
  void allgather(const Tensor& in, const Tensor& out, const Rows& rows,
                 CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle iallgather(const Tensor& in, const Tensor& out, const Rows& rows,
                                      CallSite site = Here::current()) const;

  /// This member's share of the rows of the fold of all `in`. The size divides the rows.
  Tensor reduce_scatter(const Tensor& in, ReduceOp op = ReduceOp::Sum,
                        CallSite site = Here::current()) const;
  /// `in` is stacked or concatenated. `out` may be this member's own slot of it.
  void reduce_scatter(const Tensor& in, const Tensor& out, ReduceOp op = ReduceOp::Sum,
                      CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ireduce_scatter(const Tensor& in, const Tensor& out,
                                           ReduceOp op = ReduceOp::Sum,
                                           CallSite site = Here::current()) const;
  /// Uneven: member r receives `rows[r]` rows.
  void reduce_scatter(const Tensor& in, const Tensor& out, const Rows& rows,
                      ReduceOp op = ReduceOp::Sum, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ireduce_scatter(const Tensor& in, const Tensor& out, const Rows& rows,
                                           ReduceOp op = ReduceOp::Sum,
                                           CallSite site = Here::current()) const;

  /// All members' `in`, stacked, on the root only.
  std::optional<Tensor> gather(const Tensor& in, int root, CallSite site = Here::current()) const;
  /// `out` is stacked or concatenated, and counts on the root only.
  void gather(const Tensor& in, const Tensor& out, int root, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle igather(const Tensor& in, const Tensor& out, int root,
                                   CallSite site = Here::current()) const;

  /// Deals out the rows of `in`, which is stacked or concatenated, and counts on the root only.
  void scatter(const Tensor& in, const Tensor& out, int root,
               CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle iscatter(const Tensor& in, const Tensor& out, int root,
                                    CallSite site = Here::current()) const;

  /// Slot r of `in` goes to member r, and slot r of `out` comes from it. They may be one tensor.
  void alltoall(const Tensor& in, const Tensor& out, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ialltoall(const Tensor& in, const Tensor& out,
                                     CallSite site = Here::current()) const;
  /// Uneven: `send_rows[r]` rows go to member r, and `recv_rows[r]` come from it.
  void alltoall(const Tensor& in, const Tensor& out, const Rows& send_rows, const Rows& recv_rows,
                CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ialltoall(const Tensor& in, const Tensor& out, const Rows& send_rows,
                                     const Rows& recv_rows, CallSite site = Here::current()) const;

  /// Returns once every member has called it.
  void barrier(CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ibarrier(CallSite site = Here::current()) const;

  /// Transfers between two members meet in order, and agree on dtype and shape. A send may block
  /// until its receive is posted.
  void send(const Tensor& data, int to, CallSite site = Here::current()) const;
  void recv(const Tensor& data, int from, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle isend(const Tensor& data, int to, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle irecv(const Tensor& data, int from,
                                 CallSite site = Here::current()) const;

  /// Collective: members of one color form a group, ordered by key, then by rank. A negative color
  /// joins none. The name shows in errors, and defaults to one such as "world#2/0": this group's
  /// name, the call's number, the color. One that is given also serves find_group().
  std::optional<ProcessGroup> split(int color, int key = 0, std::string name = {},
                                    CallSite site = Here::current()) const;

  /// Virtual on the simulator, where it starts at 0; else the steady clock.
  std::chrono::nanoseconds now() const;
  /// Declares compute time. Only the simulator acts on it.
  void elapse(std::chrono::nanoseconds duration) const;

 private:
  explicit ProcessGroup(std::shared_ptr<detail::Member> member) : member_(std::move(member)) {}
  friend ProcessGroup detail::group_of(std::shared_ptr<detail::Member> member);
  friend const std::shared_ptr<detail::Member>& detail::member_of(const ProcessGroup& group);

  std::shared_ptr<detail::Member> member_;
};

}  // namespace rankwise
