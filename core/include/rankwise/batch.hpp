#pragma once

#include <memory>
#include <source_location>
#include <vector>

#include "rankwise/operation.hpp"
#include "rankwise/process_group.hpp"

namespace rankwise {

/// Collects calls on one group, to submit them as one:
///
///     Batch(group).send(edge, next).recv(halo, previous).allreduce(loss).submit().wait();
///
/// Each method takes the arguments of ProcessGroup's, and checks them at once (their devices at
/// submit()). The transfers stay independent. The collectives are the same in all members' batches.
class Batch {
  using Here = std::source_location;

 public:
  /// An empty one.
  explicit Batch(const ProcessGroup& group);

  Batch& allreduce(const Tensor& data, ReduceOp op = ReduceOp::Sum,
                   CallSite site = Here::current());
  Batch& reduce(const Tensor& data, ReduceOp op, int root, CallSite site = Here::current());
  Batch& broadcast(const Tensor& data, int root, CallSite site = Here::current());
  Batch& allgather(const Tensor& in, const Tensor& out, CallSite site = Here::current());
  Batch& allgather(const Tensor& in, const Tensor& out, const Rows& rows,
                   CallSite site = Here::current());
  Batch& reduce_scatter(const Tensor& in, const Tensor& out, ReduceOp op = ReduceOp::Sum,
                        CallSite site = Here::current());
  Batch& reduce_scatter(const Tensor& in, const Tensor& out, const Rows& rows,
                        ReduceOp op = ReduceOp::Sum, CallSite site = Here::current());
  Batch& gather(const Tensor& in, const Tensor& out, int root, CallSite site = Here::current());
  Batch& scatter(const Tensor& in, const Tensor& out, int root, CallSite site = Here::current());
  Batch& alltoall(const Tensor& in, const Tensor& out, CallSite site = Here::current());
  Batch& alltoall(const Tensor& in, const Tensor& out, const Rows& send_rows, const Rows& recv_rows,
                  CallSite site = Here::current());
  Batch& barrier(CallSite site = Here::current());
  Batch& send(const Tensor& data, int to, CallSite site = Here::current());
  Batch& recv(const Tensor& data, int from, CallSite site = Here::current());

  /// Starts all the calls, and leaves the batch empty for the next ones. It is a UsageError if one
  /// of them writes memory that another uses. Calls that are never submitted never run.
  [[nodiscard]] CommHandle submit();

 private:
  Batch& add(Operation operation);

  std::shared_ptr<detail::Member> member_;
  std::vector<Operation> operations_;
};

}  // namespace rankwise
