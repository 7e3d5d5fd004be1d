// Implements the algorithms for large tensors, in which data goes straight from member to member.
// algorithms.hpp describes each one and its cost.

#include "collectives/algorithms.hpp"
#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {
namespace {

/// Returns the other members, starting with the next one, so that the members do not all send to
/// the same one at once.
std::pmr::vector<int> others(Rounds& r) {
  std::pmr::vector<int> members(r.size() - 1, r.memory());
  for (int i = 1; i < r.size(); ++i) members[i - 1] = (r.rank() + i) % r.size();
  return members;
}

/// Returns whether the chunk at `offset` of a member's piece is sent. The first chunk always is,
/// even if it is empty, so that its envelope is checked.
bool is_sent(const Partition& partition, int member, std::int64_t offset) {
  return offset == 0 || offset < partition.size(member);
}

/// Adds the transfers that bring every member's reduced chunk at `offset` to `root`, which may be
/// kEveryone.
void deliver_chunks(Rounds& r, std::span<const int> members, const Partition& partition,
                    std::int64_t offset, const Tensor& own, int root) {
  for (const int member : members) {
    if (receives_result(r.rank(), root) && is_sent(partition, member, offset)) {
      r.recv(partition.part(member, offset, r.chunk_elements()), member);
    }
    if (receives_result(member, root) && is_sent(partition, r.rank(), offset)) r.send(own, member);
  }
}

}  // namespace

Task scattered_broadcast(Rounds& r, int root) {
  // The root gets no piece, because its link already has to carry the whole tensor.
  const Partition partition = Partition::without(root, r.call().in, r.size());
  const std::int64_t chunk = r.chunk_elements();
  const std::int64_t longest = partition.largest();
  const std::pmr::vector<int> members = others(r);
  for (std::int64_t offset = 0; offset < longest; offset += chunk) {
    const Tensor own = partition.part(r.rank(), offset, chunk);
    if (r.rank() == root) {
      for (const int member : members) r.send(partition.part(member, offset, chunk), member);
    } else {
      r.recv(own, root);
    }
    co_await r.finish_round();
    for (const int member : members) {
      if (r.rank() == root || member == root) continue;
      r.recv(partition.part(member, offset, chunk), member);
      r.send(own, member);
    }
  }
  co_await r.finish_round();
}

Task direct_reduce(Rounds& r, Partition partition, std::optional<Tensor> result,
                   std::optional<int> deliver_to) {
  const int me = r.rank();
  const std::int64_t chunk = r.chunk_elements();
  const std::int64_t longest = partition.largest();
  const std::pmr::vector<int> members = others(r);
  const DType dtype = r.call().in.dtype();
  const Buffers buffers = r.scratch(r.size(), std::min(chunk, partition.size(me)) * size_of(dtype));
  std::pmr::vector<const void*> inputs(r.size(), r.memory());

  for (std::int64_t offset = 0; offset == 0 || offset < longest; offset += chunk) {
    const Tensor own = partition.part(me, offset, chunk);
    const std::int64_t count = own.numel();
    const bool folds = is_sent(partition, me, offset);
    inputs[me] = own.data();
    for (const int member : members) {
      if (folds) r.recv_zero_copy(buffers.at(member, own.bytes()), dtype, member, inputs[member]);
      if (is_sent(partition, member, offset)) r.send(partition.part(member, offset, chunk), member);
    }
    co_await r.finish_round();

    Tensor folded;
    if (folds) {
      folded = result ? result->slice(offset, offset + count) : buffers.view(me, count, dtype);
      fold_arrays(inputs, dtype, folded, r.call().op, r.size());
    }
    if (deliver_to) deliver_chunks(r, members, partition, offset, folded, *deliver_to);
  }
  co_await r.finish_round();
}

Task direct_gather(Rounds& r, Partition out, int root) {
  const Partition in(r.call().in, 1);
  const bool receives_here = receives_result(r.rank(), root);
  // A gather to one root sends each piece whole, since chunks would only add rounds.
  const std::int64_t longest = receives_here ? out.largest() : in.size(0);
  const std::int64_t chunk = root == kEveryone ? r.chunk_elements() : longest + 1;
  const std::pmr::vector<int> members = others(r);
  for (std::int64_t offset = 0; offset == 0 || offset < longest; offset += chunk) {
    for (const int member : members) {
      if (receives_here && is_sent(out, member, offset))
        r.recv(out.part(member, offset, chunk), member);
      if (receives_result(member, root) && is_sent(in, 0, offset))
        r.send(in.part(0, offset, chunk), member);
    }
    co_await r.finish_round();
    if (receives_here) out.part(r.rank(), offset, chunk).copy_from(in.part(0, offset, chunk));
  }
}

Task direct_scatter(Rounds& r) {
  const Tensor out = borrow(r.call().out);
  if (r.rank() == r.call().peer) {
    const Partition in = Partition::outgoing(r.call());
    for (const int member : others(r)) r.send(in[member], member);
    out.copy_from(in[r.rank()]);
  } else {
    r.recv(out, r.call().peer);
  }
  co_await r.finish_round();
}

Task direct_alltoall(Rounds& r) {
  const Partition in = Partition::outgoing(r.call());
  const Partition out = Partition::incoming(r.call());
  const std::int64_t chunk = r.chunk_elements();
  const std::int64_t longest = std::max(in.largest(), out.largest());
  const bool in_place = overlap(r.call().in, r.call().out);
  const DType dtype = r.call().in.dtype();
  const Buffers copies =
      r.scratch(in_place ? r.size() : 0, std::min(chunk, longest) * size_of(dtype));
  const std::pmr::vector<int> members = others(r);

  for (std::int64_t offset = 0; offset == 0 || offset < longest; offset += chunk) {
    for (const int member : members) {
      if (is_sent(out, member, offset)) r.recv(out.part(member, offset, chunk), member);
      if (!is_sent(in, member, offset)) continue;
      const Tensor piece = in.part(member, offset, chunk);
      const Tensor source = in_place ? copies.view(member, piece.numel(), dtype) : piece;
      if (in_place) source.copy_from(piece);
      r.send(source, member);
    }
    co_await r.finish_round();
  }
  out[r.rank()].copy_from(in[r.rank()]);
}

}  // namespace rankwise::detail
