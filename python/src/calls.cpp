// Implements calls.hpp.

#include "calls.hpp"

#include "rankwise/batch.hpp"

namespace rankwise::python {
namespace {

/// ProcessGroup and Batch have the same methods.
template <class Target>
void make(Target& target, const Arguments& arguments) {
  const auto& [kind, in, out, op, peer, rows, recv_rows, site] = arguments;
  switch (kind) {
    case CallKind::Send:
      return void(target.send(in, peer, site));
    case CallKind::Recv:
      return void(target.recv(in, peer, site));
    case CallKind::AllReduce:
      return void(target.allreduce(in, op, site));
    case CallKind::Reduce:
      return void(target.reduce(in, op, peer, site));
    case CallKind::Broadcast:
      return void(target.broadcast(in, peer, site));
    case CallKind::AllGather:
      return void(rows.empty() ? target.allgather(in, out, site)
                               : target.allgather(in, out, rows, site));
    case CallKind::ReduceScatter:
      return void(rows.empty() ? target.reduce_scatter(in, out, op, site)
                               : target.reduce_scatter(in, out, rows, op, site));
    case CallKind::Gather:
      return void(target.gather(in, out, peer, site));
    case CallKind::Scatter:
      return void(target.scatter(in, out, peer, site));
    case CallKind::AllToAll:
      return void(target.alltoall(in, out, rows, recv_rows, site));
    case CallKind::Barrier:
      return void(target.barrier(site));
    default:
      throw UsageError("Python has no such call");
  }
}

}  // namespace

void call(const ProcessGroup& group, const Arguments& arguments) { make(group, arguments); }

CommHandle start(const ProcessGroup& group, std::span<const Arguments> calls) {
  Batch batch(group);
  for (const Arguments& arguments : calls) make(batch, arguments);
  return batch.submit();
}

}  // namespace rankwise::python
