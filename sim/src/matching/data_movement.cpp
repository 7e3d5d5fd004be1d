// Implements move_data() from match.hpp. The simulator sends no messages. It reduces or assembles a
// collective's result once, and then copies the result to the members.

#include <algorithm>
#include <deque>

#include "matching/match.hpp"
#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/operation/partition.hpp"
#include "rankwise/detail/operation/split.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "symmetric/shared_window.hpp"

namespace rankwise::sim {
namespace {

using detail::flat;
using detail::Partition;

void fold_into(const Tensor& out, const Match& match) {
  std::vector<Tensor> inputs;
  inputs.reserve(match.size());
  for (const PostedCall& posted : match) inputs.push_back(posted.call->in);
  detail::fold_unchecked(inputs, out, match.front().call->op, std::ssize(inputs));
}

void gather_at(const Operation& receiver, const Match& match) {
  const Partition partition = Partition::incoming(receiver);
  for (const PostedCall& posted : match) {
    partition[posted.call->group->rank].copy_from(flat(posted.call->in));
  }
}

void copy_to_others(const Operation& source, const Match& match) {
  for (const PostedCall& posted : match) {
    if (posted.call != &source) flat(posted.call->out).copy_from(flat(source.out));
  }
}

void scatter_pieces(const Partition& partition, const Match& match) {
  for (const PostedCall& posted : match) {
    flat(posted.call->out).copy_from(partition[posted.call->group->rank]);
  }
}

void reduce_scatter(const Match& match) {
  const Operation& first = *match.front().call;
  const Tensor total = Tensor::zeros(first.in.shape(), first.in.dtype());
  fold_into(total, match);
  scatter_pieces(Partition(total, first.group->size(), first.send_rows), match);
}

void alltoall(const Match& match) {
  std::vector<Tensor> copies;
  std::vector<Partition> outgoing;
  outgoing.reserve(match.size());
  for (const PostedCall& posted : match) {
    const Operation& call = *posted.call;
    const bool in_place = detail::overlap(call.in, call.out);
    outgoing.emplace_back(in_place ? copies.emplace_back(call.in.clone()) : call.in,
                          call.group->size(), call.send_rows);
  }
  for (const PostedCall& posted : match) {
    const Group& group = *posted.call->group;
    const Partition incoming = Partition::incoming(*posted.call);
    for (int from = 0; from < group.size(); ++from) {
      incoming[from].copy_from(outgoing[from][group.rank]);
    }
  }
}

void split(const Match& match) {
  std::vector<detail::SplitArguments> arguments(match.size());
  for (std::size_t i = 0; i < match.size(); ++i)
    arguments[i] = detail::arguments_of(*match[i].call);
  const std::vector<Group> groups = detail::split_groups(*match.front().call->group, arguments);
  for (std::size_t i = 0; i < match.size(); ++i) *match[i].call->internal.split_result = groups[i];
}

bool has_no_data(const PostedCall& posted) { return posted.call->device() == Device::meta(); }

/// Members that pass host tensors get zeros from those whose GPUs have no values.
void move_data_with_zeros(Match match, std::uint64_t seed) {
  std::deque<Operation> stand_ins;
  for (PostedCall& posted : match) {
    if (!has_no_data(posted)) continue;
    Operation& call = stand_ins.emplace_back(*posted.call);
    call.in = Tensor::zeros(call.in.shape(), call.in.dtype());
    call.out = Tensor::zeros(call.out.shape(), call.out.dtype());
    posted.call = &call;
  }
  move_data(match, seed);
}

}  // namespace

void move_data(const Match& match, std::uint64_t seed) {
  const Operation& first = *match.front().call;
  if (std::ranges::all_of(match, has_no_data)) return;
  if (std::ranges::any_of(match, has_no_data)) return move_data_with_zeros(match, seed);
  if (has_absent_members(match)) return move_data_with_absent(match);
  const auto root = [&]() -> const Operation& { return *match[first.peer].call; };
  switch (first.kind) {
    case CallKind::Send:
    case CallKind::Recv:
      return match.back().call->out.copy_from(first.in);
    case CallKind::AllReduce:
      fold_into(first.out, match);
      return copy_to_others(first, match);
    case CallKind::Reduce:
      return fold_into(root().out, match);
    case CallKind::Broadcast:
      return copy_to_others(root(), match);
    case CallKind::AllGather:
      gather_at(first, match);
      return copy_to_others(first, match);
    case CallKind::ReduceScatter:
      return reduce_scatter(match);
    case CallKind::Gather:
    case CallKind::UnevenGather:
      return gather_at(root(), match);
    case CallKind::Scatter:
    case CallKind::UnevenScatter:
      return scatter_pieces(Partition::outgoing(root()), match);
    case CallKind::AllToAll:
      return alltoall(match);
    case CallKind::Split:
      return split(match);
    case CallKind::Allocate:
      split(match);
      return SharedWindow::open(match, seed);
    case CallKind::Put:
    case CallKind::Get:
    case CallKind::Signal:
      return SharedWindow::of(first).arrive(first);
    case CallKind::WaitSignal:
    case CallKind::Barrier:
      return;
  }
}

}  // namespace rankwise::sim
