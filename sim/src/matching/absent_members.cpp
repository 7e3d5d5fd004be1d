// Implements the functions of match.hpp for a collective in which some members are absent. Each
// absent member contributes the data of the first played one.

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "matching/match.hpp"
#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/operation/partition.hpp"
#include "rankwise/detail/operation/split.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise::sim {
namespace {

/// Fills `to` with as many copies of `from` as it takes, or with zeros if `from` is empty.
void fill_with_copies(const Tensor& to, const Tensor& from) {
  if (to.bytes() == 0) return;
  auto* const out = static_cast<std::byte*>(to.data());
  if (from.bytes() == 0) std::memset(out, 0, to.bytes());
  for (std::size_t at = 0; from.bytes() > 0 && at < to.bytes(); at += from.bytes())
    std::memmove(out + at, from.data(), std::min(from.bytes(), to.bytes() - at));
}

/// The absent members' inputs are reduced by doubling, so that the work grows only with the
/// logarithm of their number.
Tensor reduce_with_absent(const Match& match) {
  const Operation& first = *match.front().call;
  const DType wide = detail::accumulator_of(first.in.dtype());
  std::vector<Tensor> terms;
  for (const PostedCall& posted : match) terms.push_back(posted.call->in.to(wide));
  const Tensor power = terms.front().clone();
  for (std::size_t absent = first.group->size() - match.size(); absent > 0; absent /= 2) {
    if (absent % 2 == 1) terms.push_back(power.clone());
    detail::fold_unchecked(std::vector{power, power}, power, first.op, 1);
  }
  Tensor total = detail::zeros_like(first.in);
  detail::fold_unchecked(terms, total, first.op, first.group->size());
  return total;
}

/// Fills each piece of the receiver's output. `sent(i)` returns what the i-th call of the match
/// sends. An absent member sends the same as the first.
void receive_from_all(const Operation& receiver, const Match& match,
                      const std::function<Tensor(std::size_t)>& sent) {
  const detail::Partition incoming = detail::Partition::incoming(receiver);
  const Tensor from_absent = sent(0).clone();
  std::size_t next = 0;
  for (int member = 0; member < receiver.group->size(); ++member) {
    const bool played = next < match.size() && match[next].call->group->rank == member;
    fill_with_copies(incoming[member], played ? sent(next++) : from_absent);
  }
}

void alltoall_with_absent(const Match& match) {
  std::vector<Tensor> inputs;  // They are copies, because a call may work in place.
  for (const PostedCall& posted : match) inputs.push_back(posted.call->in.clone());
  for (const PostedCall& posted : match) {
    const Group& group = *posted.call->group;
    receive_from_all(*posted.call, match, [&](std::size_t i) {
      return detail::Partition(inputs[i], group.size(), match[i].call->send_rows)[group.rank];
    });
  }
}

void split_with_absent(const Match& match) {
  std::uint64_t id = 0;
  for (const PostedCall& posted : match)
    id = std::max(id, detail::arguments_of(*posted.call).unused_id);
  for (const PostedCall& posted : match) {
    if (detail::arguments_of(*posted.call).color < 0) continue;
    detail::SplitResult& result = detail::result_of(*posted.call);
    std::vector<int> members = result.known_members();
    result.id = id;
    result.rank = static_cast<int>(std::ranges::find(members, posted.rank()) - members.begin());
    result.members = std::make_shared<const std::vector<int>>(std::move(members));
  }
}

}  // namespace

void check_absent_members(const Match& match) {
  for (const PostedCall& posted : match) {
    const Operation& call = *posted.call;
    const auto refuse = [&](std::string_view what, std::string_view hint) {
      throw UsageError(fmt::format("the {} at {} needs all {} members of {}, but only {} {} played"
                                   "\nhint: {}",
                                   what, detail::location_of(call.site), call.group->size(),
                                   detail::quote(call.group->name), match.size(),
                                   match.size() == 1 ? "is" : "are", hint),
                       {posted.rank()});
    };
    if (call.kind == CallKind::Allocate) refuse("symmetric memory", "play all of them");
    if (call.kind == CallKind::Split && detail::arguments_of(call).color >= 0 &&
        !detail::result_of(call).known_members) {
      refuse("split",
             "the other members' colors are unknown; use Mesh or new_group, which say who is in "
             "each group");
    }
  }
}

void move_data_with_absent(const Match& match) {
  const Operation& first = *match.front().call;
  const auto input = [&](std::size_t i) { return match[i].call->in; };
  const auto give_each = [&](const std::function<Tensor(int member)>& part) {
    for (const PostedCall& posted : match)
      fill_with_copies(posted.call->out, part(posted.call->group->rank));
  };
  // If a call has a root and that is absent, the played members' tensors stay as they are.
  const Operation* root = call_of(match, first.peer);
  switch (first.kind) {
    case CallKind::AllReduce:
      return give_each([total = reduce_with_absent(match)](int) { return total; });
    case CallKind::ReduceScatter: {
      const Tensor total = reduce_with_absent(match);
      const detail::Partition pieces(total, first.group->size(), first.send_rows);
      return give_each([&](int member) { return pieces[member]; });
    }
    case CallKind::Reduce:
      if (root != nullptr) fill_with_copies(root->out, reduce_with_absent(match));
      return;
    case CallKind::Broadcast:
      if (root == nullptr) return;
      // The root may have passed const memory.
      for (const PostedCall& posted : match) {
        if (posted.call != root) fill_with_copies(posted.call->out, root->in);
      }
      return;
    case CallKind::AllGather:
      for (const PostedCall& posted : match) receive_from_all(*posted.call, match, input);
      return;
    case CallKind::Gather:
    case CallKind::UnevenGather:
      if (root != nullptr) receive_from_all(*root, match, input);
      return;
    case CallKind::Scatter:
    case CallKind::UnevenScatter:
      if (root == nullptr) return;
      return give_each([all = detail::Partition::outgoing(*root)](int to) { return all[to]; });
    case CallKind::AllToAll:
      return alltoall_with_absent(match);
    case CallKind::Split:
      return split_with_absent(match);
    default:
      return;
  }
}

}  // namespace rankwise::sim
