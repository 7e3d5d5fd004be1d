// This header describes a communication call as plain data. ProcessGroup fills in an Operation, and
// a backend reads it (see primitive.hpp). Only authors of backends need these types.

#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/call_site.hpp"
#include "rankwise/tensor.hpp"

namespace rankwise {

struct Group;
struct Operation;

namespace detail {

struct Window;

/// The fields of an Operation that only Rankwise's own layers use.
struct Internals {
  /// Whether the call has no tensors, or only small host tensors, and should wait for no GPU work.
  bool host_only = false;
  /// Whether the call is a reduction that must give the bits of fold(), even on NCCL.
  bool exact = false;
  /// Whether the call follows a stream that is being captured into a CUDA graph.
  bool captured = false;
  /// Whether the tensors are the simulator's views of tensors on a virtual GPU.
  bool views_gpu = false;
  /// For a collective, the number of collectives that were submitted together with it,
  /// itself included.
  std::uint64_t batch_size = 0;
  /// The call that this operation helps to carry out, or null. For example, a transfer may be a
  /// part of a collective.
  const Operation* part_of = nullptr;
  /// The call's encoded signature, if it has been worked out in advance. Its Request owns the
  /// bytes.
  std::string_view envelope;
  /// For a split, the place where the new group's id, members and rank are written.
  std::shared_ptr<Group> split_result;
  /// For a call of SymmetricMemory, the memory that it works on.
  std::shared_ptr<Window> window;
  std::int64_t offset = 0;  ///< The flat index of the first element of a put or a get.
  int slot = 0;             ///< The slot of a signal, or of a wait for one.
};

}  // namespace detail

/// A process group, as one of its members sees it.
struct Group {
  /// The group's id, which is the same on all members. Two groups that have a member in common
  /// never have the same id. The world's id is 0.
  std::uint64_t id = 0;
  /// The name that errors and traces show.
  std::string name;
  /// The members' ranks in the world, indexed by their rank in the group.
  std::shared_ptr<const std::vector<int>> members;
  /// This member's rank in the group.
  int rank = 0;

  /// Returns the number of members.
  int size() const { return static_cast<int>(members->size()); }
  /// Returns a member's rank in the world. The argument is not checked.
  int global_rank(int group_rank) const { return (*members)[group_rank]; }
  /// Returns this member's rank in the world.
  int global_rank() const { return global_rank(rank); }
};

/// The ProcessGroup method that made a call. A later release may add kinds, so a backend should
/// leave the kinds that it does not know to with_collectives().
enum class CallKind {
  Send,
  Recv,
  AllReduce,
  Reduce,
  Broadcast,
  AllGather,
  ReduceScatter,
  Gather,
  Scatter,
  AllToAll,
  Barrier,
  Split,
  // The next five belong to SymmetricMemory, and are no part of the interface. An outside backend
  // receives them as splits, sends and receives.
  Allocate,
  Put,
  Get,
  Signal,
  WaitSignal,
  // A gather and a scatter with row counts, which only the root has.
  UnevenGather,
  UnevenScatter
};

namespace detail {
/// Returns whether `kind` is the put, get, signal or wait of a SymmetricMemory.
constexpr bool is_one_sided(CallKind kind) {
  return kind == CallKind::Put || kind == CallKind::Get || kind == CallKind::Signal ||
         kind == CallKind::WaitSignal;
}
}  // namespace detail

/// Returns whether `kind` is a point-to-point call, as opposed to a collective.
constexpr bool is_transfer(CallKind kind) {
  return kind == CallKind::Send || kind == CallKind::Recv || detail::is_one_sided(kind);
}

/// What a backend may tell the trace about a call. Every field is optional. The backend sets them
/// before it completes the operation, and takes the times from its own now().
struct CallTimes {
  /// The time at which the other ranks had arrived and data began to move.
  std::optional<std::chrono::nanoseconds> started;
  /// The time at which the call ended. If it is empty, the trace uses the end of the wait.
  std::optional<std::chrono::nanoseconds> finished;
  /// The name of the algorithm. The text must never be freed, so use a string literal.
  std::string_view algorithm;
  /// For a call on a virtual GPU, the time at which the work that it follows had ended.
  std::optional<std::chrono::nanoseconds> reached = std::nullopt;
};

/// One call of one rank, as a backend receives it. Its arguments have already been checked.
struct Operation {
  CallKind kind = CallKind::Barrier;
  /// The group on which the call was made.
  std::shared_ptr<const Group> group;
  /// The call's input and output. A call that takes one tensor, such as an allreduce or a send, has
  /// that tensor in both fields.
  Tensor in;
  Tensor out;
  /// The op of a reduction.
  ReduceOp op = ReduceOp::Sum;
  /// The root of a collective, or the other end of a transfer, as a rank in the group.
  int peer = 0;
  /// For a call with row counts, the number of rows that go to each member and that come from each
  /// member. Both are empty for any other call. An UnevenGather has only `recv_rows`, and an
  /// UnevenScatter only `send_rows`, and only on the root.
  std::vector<std::int64_t> send_rows;
  std::vector<std::int64_t> recv_rows;
  /// The line of the program that made the call.
  CallSite site;

  /// The call's sequence number, from 1. A group numbers its collectives in one sequence, and its
  /// transfers in one sequence for each sender and receiver.
  std::uint64_t number = 0;
  /// The transfer's channel, which acts as a tag. A backend must match sends with receives first
  /// in, first out, separately for each combination of channel, sender and receiver.
  std::uint64_t channel = 0;
  /// Where the backend may report the call's times. It is null unless the call is traced, and no
  /// other operation shares it.
  std::shared_ptr<CallTimes> times;
  /// This field is no part of the interface. A backend only copies it along with the rest.
  detail::Internals internal;

  /// Returns whether this is a point-to-point call, as opposed to a collective.
  bool is_transfer() const { return rankwise::is_transfer(kind); }
  /// Returns the tensor that every member passes: `out` for a scatter, and `in` otherwise. On
  /// members other than the root, a scatter has no `in` and a gather has no `out`.
  const Tensor& tensor() const {
    return kind == CallKind::Scatter || kind == CallKind::UnevenScatter ? out : in;
  }
  /// Returns the device of tensor().
  const Device& device() const { return detail::device_of(tensor()); }
};

}  // namespace rankwise
