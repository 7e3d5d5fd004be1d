// Every collective, from transfers. Below, n is the group's size and B the whole tensor's bytes.
//
// Reductions give the bits of fold() over the members in order, which rules out a ring.
//
// No member finishes before it has heard, directly or through others, from every member, and so no
// member succeeds in a call that another made differently. And in the first round each hears from
// the one before it, if only by an empty message. Members that disagree may choose different
// algorithms and wait in different places, but two of them are neighbours, so they cannot hang.

#include <bit>
#include <optional>

#include "rankwise/detail/slots.hpp"
#include "rankwise/detail/split.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/thresholds.hpp"
#include "rounds.hpp"

namespace rankwise::detail {
namespace {

constexpr int kEveryone = -1;

bool collects(int member, int root) { return root == kEveryone || root == member; }

/// The other members, starting from the next one, so that not all turn to the same member at once.
std::vector<int> others(const Rounds& r) {
  std::vector<int> members(r.size() - 1);
  for (int i = 1; i < r.size(); ++i) members[i - 1] = (r.rank() + i) % r.size();
  return members;
}

std::int64_t chunk_elements(const Rounds& r) {
  return static_cast<std::int64_t>(chunk_bytes(r.size()) / size_of(r.call().in.dtype()));
}

/// Whether the chunk at `offset` of a member's slot travels. The first always does.
bool travels(const Slots& slots, int member, std::int64_t offset) {
  return offset == 0 || offset < slots.size(member);
}

/// Tasks start only when they are awaited.
Task in_turn(Task first, Task second) {
  co_await first;
  co_await second;
}

/// Adds an empty message to the member `distance` after this one.
void greet(Rounds& r, int distance) {
  r.recv(Tensor(), (r.rank() + r.size() - distance) % r.size());
  r.send(Tensor(), (r.rank() + distance) % r.size());
}

/// ceil(log2 n) rounds of greetings, after which each member has heard from all. The last round is
/// left open, so that the next algorithm's first messages share it.
Task agree(Rounds& r) {
  for (int distance = 1; distance < r.size(); distance *= 2) {
    co_await r.finish_round();
    greet(r, distance);
  }
}

Task finish(Rounds& r) { co_await r.finish_round(); }

/// ceil(log2 n) rounds down a binomial tree; a member sends B in each at most.
Task tree_broadcast(Rounds& r, Tensor data, int root) {
  const int n = r.size();
  const int place = (r.rank() - root + n) % n;
  const auto subtree = static_cast<int>(place == 0 ? std::bit_ceil<unsigned>(n) : place & -place);
  if (place != 0) {
    r.recv(data, (place - subtree + root) % n);
    co_await r.finish_round();
  }
  for (int step = subtree / 2; step >= 1; step /= 2) {
    if (place + step < n) r.send(data, (place + step + root) % n);
  }
  co_await r.finish_round();
}

/// Two rounds: the root deals out the slots, and the others pass theirs round. The root sends under
/// 2B, the others under B.
Task scattered_broadcast(Rounds& r, Tensor data, int root) {
  const Slots slots(data, r.size());
  if (r.rank() == root) {
    for (const int member : others(r)) r.send(slots[member], member);
    for (const int member : others(r)) r.send(slots[root], member);
  } else {
    r.recv(slots[r.rank()], root);
    co_await r.finish_round();
    for (const int member : others(r)) {
      r.recv(slots[member], member);
      if (member != root) r.send(slots[r.rank()], member);
    }
  }
  co_await r.finish_round();
}

/// One round at two members, each of which sends B.
Task exchange_allreduce(Rounds& r) {
  const Tensor data = flat(r.call().in);
  const int other = 1 - r.rank();
  std::vector<Tensor> inputs = r.scratch(2, data.numel(), data.dtype());
  inputs[r.rank()] = data;
  r.recv(inputs[other], other);
  r.send(data, other);
  co_await r.finish_round();
  fold_unchecked(inputs, data, r.call().op, 2);
}

/// ceil(log2 n) rounds up a binomial tree, nearest members first, which is fold()'s own tree. A
/// member sends B once (2B for 16-bit floats, whose partial results are float32). Member 0 ends
/// with the result, and hands it to a root other than itself in one more round.
Task tree_reduce(Rounds& r, int root) {
  const Tensor data = flat(r.call().in);
  const ReduceOp op = r.call().op;
  const std::vector<Tensor> pair = r.scratch(2, data.numel(), accumulator_of(data.dtype()));
  const Tensor& partial = pair[0];
  partial.copy_from(data.to(partial.dtype()));

  int step = 1;
  for (; step < r.size() && (r.rank() & step) == 0; step *= 2) {
    if (r.rank() + step >= r.size()) continue;
    r.recv(pair[1], r.rank() + step);
    co_await r.finish_round();
    fold_unchecked(pair, partial, op, 1);
  }
  if (r.rank() != 0) {
    r.send(partial, r.rank() - step);
    if (r.rank() == root) r.recv(data, 0);
  } else {
    fold_unchecked(std::span(pair).first(1), partial, op, r.size());
    const Tensor result = partial.to(data.dtype());
    if (root == 0) {
      data.copy_from(result);
    } else {
      r.send(result, root);
    }
  }
  co_await r.finish_round();
}

/// Adds the transfers that bring every member's folded chunk at `offset` to `root`, or to
/// kEveryone.
void deliver_chunks(Rounds& r, const Slots& slots, std::int64_t offset, const Tensor& own,
                    int root) {
  for (const int member : others(r)) {
    if (collects(r.rank(), root) && travels(slots, member, offset)) {
      r.recv(slots.part(member, offset, chunk_elements(r)), member);
    }
    if (collects(member, root) && travels(slots, r.rank(), offset)) r.send(own, member);
  }
}

/// Each member folds its own slot of `slots` into `result`, a chunk in each round, and sends under
/// B to the others. If `deliver_to` names a root or kEveryone, the folded chunks go on to that
/// place in `slots`, each one round behind: under B more. Without `result`, they pass through
/// scratch.
Task direct_reduce(Rounds& r, Slots slots, std::optional<Tensor> result,
                   std::optional<int> deliver_to) {
  const int me = r.rank();
  const std::int64_t chunk = chunk_elements(r);
  const std::int64_t longest = slots.largest();
  const std::vector<int> members = others(r);
  const std::vector<Tensor> buffers =
      r.scratch(r.size(), std::min(chunk, slots.size(me)), r.call().in.dtype());
  std::vector<Tensor> inputs(r.size());

  for (std::int64_t offset = 0; offset == 0 || offset < longest; offset += chunk) {
    inputs[me] = slots.part(me, offset, chunk);
    const std::int64_t count = inputs[me].numel();
    const bool folds = travels(slots, me, offset);
    for (const int member : members) {
      inputs[member] = buffers[member].slice(0, count);
      if (folds) r.recv(inputs[member], member);
      if (travels(slots, member, offset)) r.send(slots.part(member, offset, chunk), member);
    }
    co_await r.finish_round();

    Tensor folded;
    if (folds) {
      folded = result ? result->slice(offset, offset + count) : buffers[me].slice(0, count);
      fold_unchecked(inputs, folded, r.call().op, r.size());
    }
    if (deliver_to) deliver_chunks(r, slots, offset, folded, *deliver_to);
  }
  co_await r.finish_round();
}

Task allreduce(Rounds& r) {
  const Tensor data = flat(r.call().in);
  if (data.bytes() > kTreeLimitBytes) {
    const Slots slots(data, r.size());
    return direct_reduce(r, slots, slots[r.rank()], kEveryone);
  }
  if (r.size() == 2) return exchange_allreduce(r);
  if (r.size() > 1) greet(r, 1);
  return in_turn(tree_reduce(r, 0), tree_broadcast(r, data, 0));
}

Task reduce(Rounds& r) {
  const int root = r.call().peer;
  if (r.call().in.bytes() <= kTreeLimitBytes) return in_turn(agree(r), tree_reduce(r, root));
  const Slots slots(r.call().in, r.size());
  return direct_reduce(r, slots, r.rank() == root ? std::optional(slots[root]) : std::nullopt,
                       root);
}

Task broadcast(Rounds& r) {
  const Tensor data = flat(r.call().in);
  const int root = r.call().peer;
  if (data.bytes() <= kTreeLimitBytes || r.size() <= 2) return tree_broadcast(r, data, root);
  return scattered_broadcast(r, data, root);
}

/// One round, in which a member sends its `in` to `root`, or to kEveryone.
Task direct_gather(Rounds& r, Slots out, int root) {
  const Tensor in = flat(r.call().in);
  for (const int member : others(r)) {
    if (collects(r.rank(), root)) r.recv(out[member], member);
    if (collects(member, root)) r.send(in, member);
  }
  co_await r.finish_round();
  if (collects(r.rank(), root)) out[r.rank()].copy_from(in);
}

/// One round, in which the root sends under B.
Task direct_scatter(Rounds& r) {
  const Tensor out = flat(r.call().out);
  if (r.rank() == r.call().peer) {
    const Slots in = Slots::outgoing(r.call());
    for (const int member : others(r)) r.send(in[member], member);
    out.copy_from(in[r.rank()]);
  } else {
    r.recv(out, r.call().peer);
  }
  co_await r.finish_round();
}

/// A round for each chunk of the largest slot; a member sends under B. The chunks let a call in
/// place send from bounded scratch. All use them, since no member knows whether another is in
/// place.
Task direct_alltoall(Rounds& r) {
  const Slots in = Slots::outgoing(r.call());
  const Slots out = Slots::incoming(r.call());
  const std::int64_t chunk = chunk_elements(r);
  const std::int64_t longest = std::max(in.largest(), out.largest());
  const bool in_place = overlap(r.call().in, r.call().out);
  const std::vector<Tensor> copies =
      r.scratch(in_place ? r.size() : 0, std::min(chunk, longest), r.call().in.dtype());

  for (std::int64_t offset = 0; offset == 0 || offset < longest; offset += chunk) {
    for (const int member : others(r)) {
      if (travels(out, member, offset)) r.recv(out.part(member, offset, chunk), member);
      if (!travels(in, member, offset)) continue;
      const Tensor piece = in.part(member, offset, chunk);
      const Tensor source = in_place ? copies[member].slice(0, piece.numel()) : piece;
      if (in_place) source.copy_from(piece);
      r.send(source, member);
    }
    co_await r.finish_round();
  }
  out[r.rank()].copy_from(in[r.rank()]);
}

/// An allgather of the ballots.
Task split(Rounds& r) {
  std::vector<Ballot> ballots(r.size());
  const Tensor table =
      Tensor::wrap(ballots.data(), {ballots.size() * sizeof(Ballot)}, DType::UInt8, Device::cpu());
  Task allgather = direct_gather(r, Slots(table, r.size()), kEveryone);
  co_await allgather;
  *r.call().joined = divide(*r.call().group, ballots)[r.rank()];
}

}  // namespace

Task run_collective(Rounds& rounds) {
  const Operation& call = rounds.call();
  switch (call.kind) {
    case CallKind::Barrier:
      return in_turn(agree(rounds), finish(rounds));
    case CallKind::AllReduce:
      return allreduce(rounds);
    case CallKind::Reduce:
      return reduce(rounds);
    case CallKind::Broadcast:
      return in_turn(agree(rounds), broadcast(rounds));
    case CallKind::AllGather:
      return direct_gather(rounds, Slots::incoming(call), kEveryone);
    case CallKind::ReduceScatter:
      return direct_reduce(rounds, Slots::outgoing(call), flat(call.out), std::nullopt);
    case CallKind::Gather:
      return in_turn(agree(rounds), direct_gather(rounds, Slots::incoming(call), call.peer));
    case CallKind::Scatter:
      return in_turn(agree(rounds), direct_scatter(rounds));
    case CallKind::AllToAll:
      return direct_alltoall(rounds);
    case CallKind::Split:
      return split(rounds);
    case CallKind::Send:
    case CallKind::Recv:
      break;
  }
  throw UsageError("a transfer is not a collective");
}

}  // namespace rankwise::detail
