// This header declares ProcessGroup, through which a rank makes every collective and point-to-point
// call. A program gets its first group, the world, from run() or Process in run.hpp.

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
// Rankwise's own layers use these to get from a ProcessGroup to the state behind it, and back.
class Member;
const std::shared_ptr<Member>& member_of(const ProcessGroup& group);
ProcessGroup group_of(std::shared_ptr<Member> member);
}  // namespace detail

/// One row count for each member of a group, in rank order. A row is one entry along dimension 0.
using Rows = std::vector<std::int64_t>;

/// A set of ranks that communicate, like an NCCL communicator. The ranks in it are its members. A
/// group comes from run(), Process or split(), and its copies refer to the same group. Rank
/// arguments such as `root`, `to` and `from` count within the group, not within the world.
///
/// Matching. send() and recv() are transfers, and every other communication call is a collective.
/// All members must make a group's collectives in the same order, and must agree on op, root,
/// dtype, shape and tensor name. A collective may block until all members have called it. Ranks
/// that share several groups must also keep one order of collectives across those groups.
///
/// Asynchronous calls. A method with the prefix `i`, such as iallreduce(), starts the call in the
/// background and returns a CommHandle. Until you have waited for the handle, do not write the
/// call's inputs, and do not read or write its outputs.
///
/// Tensors. Where a call takes `in` and `out`, the two must have the same dtype and device, and may
/// overlap only as its comment allows. A tensor that holds one part for each member may be stacked,
/// as [size(), ...part], or concatenated along dimension 0. A call on CUDA tensors starts after the
/// work that is already queued on their GPU's current stream (see stream.hpp).
///
/// Errors. A bad argument throws a UsageError before anything is sent, and the group stays usable.
/// Any other error, such as a MismatchError, a DeadlockError or a TimeoutError, ends the world: all
/// pending and later calls on all ranks throw that first error. An asynchronous call throws it from
/// its handle. A call after run() has returned or the Process has closed throws a UsageError.
/// Errors name the line in `site`, which is the caller's by default.
///
/// Threads. Any thread may make a rank's calls, but only one thread at a time may use the groups
/// and handles of that rank.
class ProcessGroup {
  using Here = std::source_location;

 public:
  /// Returns the caller's rank in this group, from 0 to size() - 1.
  int rank() const;
  /// Returns the number of members.
  int size() const;
  /// Returns a member's rank in the world. Throws a UsageError if the group has no such member.
  int global_rank(int group_rank) const;
  /// Returns the rank in this group of a rank of the world, or nothing if that rank is not a
  /// member. Throws a UsageError if the world has no such rank.
  std::optional<int> group_rank(int global_rank) const;
  /// Returns the name that errors and traces show. The group of all ranks is named "world".
  const std::string& name() const;
  /// Returns the device on which this rank should allocate its tensors. See Config::device.
  Device device() const;

  /// Returns this same group, except that its calls start after `event` instead of after the
  /// current stream's work: `group.after(event).iallreduce(data)`. Each call waits for the work
  /// that the event has recorded when the call is made.
  [[nodiscard]] ProcessGroup after(const Event& event) const;

  /// Reduces `data` elementwise over all members, and stores the result in every member's `data`.
  /// supports() says which ops a dtype has, and fold() describes the order of the arithmetic.
  void allreduce(const Tensor& data, ReduceOp op = ReduceOp::Sum,
                 CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle iallreduce(const Tensor& data, ReduceOp op = ReduceOp::Sum,
                                      CallSite site = Here::current()) const;

  /// Reduces `data` like allreduce(), but stores the result only on the root. The other members'
  /// `data` does not change.
  void reduce(const Tensor& data, ReduceOp op, int root, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ireduce(const Tensor& data, ReduceOp op, int root,
                                   CallSite site = Here::current()) const;

  /// Copies the root's `data` into every other member's `data`.
  void broadcast(const Tensor& data, int root, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ibroadcast(const Tensor& data, int root,
                                      CallSite site = Here::current()) const;

  /// Returns a new tensor of shape [size(), ...in.shape()] that holds every member's `in`.
  Tensor allgather(const Tensor& in, CallSite site = Here::current()) const;

  /// Gathers every member's `in` into `out`, which is stacked or concatenated. To work in place,
  /// pass this member's own part of `out` as `in`.
  void allgather(const Tensor& in, const Tensor& out, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle iallgather(const Tensor& in, const Tensor& out,
                                      CallSite site = Here::current()) const;

  /// Gathers parts of different lengths. Member r contributes `rows[r]` rows, and `out` receives
  /// their concatenation. All members must pass the same `rows` and the same shape of a row.
  void allgather(const Tensor& in, const Tensor& out, const Rows& rows,
                 CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle iallgather(const Tensor& in, const Tensor& out, const Rows& rows,
                                      CallSite site = Here::current()) const;

  /// Reduces `in` over all members, cuts the result into size() equal parts along dimension 0, and
  /// returns this member's part as a new tensor. The number of rows must be a multiple of size().
  Tensor reduce_scatter(const Tensor& in, ReduceOp op = ReduceOp::Sum,
                        CallSite site = Here::current()) const;

  /// Reduces `in`, which is stacked or concatenated, and stores this member's part of the result in
  /// `out`. To work in place, pass this member's own part of `in` as `out`.
  void reduce_scatter(const Tensor& in, const Tensor& out, ReduceOp op = ReduceOp::Sum,
                      CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ireduce_scatter(const Tensor& in, const Tensor& out,
                                           ReduceOp op = ReduceOp::Sum,
                                           CallSite site = Here::current()) const;

  /// Reduces `in`, and scatters parts of different lengths: member r receives `rows[r]` rows. All
  /// members must pass the same `rows`.
  void reduce_scatter(const Tensor& in, const Tensor& out, const Rows& rows,
                      ReduceOp op = ReduceOp::Sum, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ireduce_scatter(const Tensor& in, const Tensor& out, const Rows& rows,
                                           ReduceOp op = ReduceOp::Sum,
                                           CallSite site = Here::current()) const;

  /// On the root, returns a new tensor of shape [size(), ...in.shape()] that holds every member's
  /// `in`. On the other members, returns nothing.
  std::optional<Tensor> gather(const Tensor& in, int root, CallSite site = Here::current()) const;

  /// Gathers every member's `in` into the root's `out`, which is stacked or concatenated. The other
  /// members' `out` is ignored.
  void gather(const Tensor& in, const Tensor& out, int root, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle igather(const Tensor& in, const Tensor& out, int root,
                                   CallSite site = Here::current()) const;

  /// Gathers parts of different lengths. Member r contributes `rows[r]` rows, and the root's `out`
  /// receives their concatenation. The other members' `out` and `rows` are ignored, so only the
  /// root needs to know all counts. A member whose `in` has another count causes a MismatchError.
  void gather(const Tensor& in, const Tensor& out, const Rows& rows, int root,
              CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle igather(const Tensor& in, const Tensor& out, const Rows& rows, int root,
                                   CallSite site = Here::current()) const;

  /// Copies part r of the root's `in`, which is stacked or concatenated, into member r's `out`. The
  /// other members' `in` is ignored. The tensor name that members must agree on is that of `out`.
  void scatter(const Tensor& in, const Tensor& out, int root,
               CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle iscatter(const Tensor& in, const Tensor& out, int root,
                                    CallSite site = Here::current()) const;

  /// Scatters parts of different lengths: member r receives `rows[r]` rows of the root's `in`. The
  /// other members' `in` and `rows` are ignored. A member whose `out` has another count causes a
  /// MismatchError.
  void scatter(const Tensor& in, const Tensor& out, const Rows& rows, int root,
               CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle iscatter(const Tensor& in, const Tensor& out, const Rows& rows, int root,
                                    CallSite site = Here::current()) const;

  /// Sends part r of `in` to member r, and receives part r of `out` from member r. Both have the
  /// same shape, in which the number of rows is a multiple of size(). They may be the same tensor.
  void alltoall(const Tensor& in, const Tensor& out, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ialltoall(const Tensor& in, const Tensor& out,
                                     CallSite site = Here::current()) const;

  /// Exchanges parts of different lengths. This member sends `send_rows[r]` rows to member r, and
  /// receives `recv_rows[r]` rows from it. Each pair of members must agree on its counts.
  void alltoall(const Tensor& in, const Tensor& out, const Rows& send_rows, const Rows& recv_rows,
                CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ialltoall(const Tensor& in, const Tensor& out, const Rows& send_rows,
                                     const Rows& recv_rows, CallSite site = Here::current()) const;

  /// Blocks until every member has called it. It does not wait for work that is queued on a GPU.
  void barrier(CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle ibarrier(CallSite site = Here::current()) const;

  /// Sends `data` to the member `to`, or receives it from the member `from`. The peer cannot be the
  /// caller. There are no tags: the n-th send from one member to another matches the n-th receive,
  /// and the two must agree on dtype and shape, and on the tensor's name if both have one. A send
  /// may block until its receive is posted, so two members that send to each other need isend() and
  /// irecv(), or a Batch.
  void send(const Tensor& data, int to, CallSite site = Here::current()) const;
  void recv(const Tensor& data, int from, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle isend(const Tensor& data, int to, CallSite site = Here::current()) const;
  [[nodiscard]] CommHandle irecv(const Tensor& data, int from,
                                 CallSite site = Here::current()) const;

  /// Divides the group into subgroups, and returns the caller's. This is a collective. Members that
  /// pass the same `color` form one group, ordered by `key` and then by their rank in this group. A
  /// member that passes a negative color joins no group, and gets nothing.
  ///
  /// Errors and traces show `name`, and find_group() finds the group by it. Without a name, they
  /// show one such as "world#2/0": this group's name, the number of this collective, and the color.
  std::optional<ProcessGroup> split(int color, int key = 0, std::string name = {},
                                    CallSite site = Here::current()) const;

  /// Returns the current time. On the simulator this is virtual time, which starts at 0. On the
  /// other backends it is the steady clock.
  std::chrono::nanoseconds now() const;
  /// Declares that this rank computes for `duration`. The simulator advances the rank's clock by
  /// that much, and the other backends do nothing. A negative duration throws a UsageError.
  void elapse(std::chrono::nanoseconds duration) const;

 private:
  explicit ProcessGroup(std::shared_ptr<detail::Member> member) : member_(std::move(member)) {}
  friend ProcessGroup detail::group_of(std::shared_ptr<detail::Member> member);
  friend const std::shared_ptr<detail::Member>& detail::member_of(const ProcessGroup& group);

  std::shared_ptr<detail::Member> member_;
};

}  // namespace rankwise
