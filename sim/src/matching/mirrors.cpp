// Implements mirrors.hpp.

#include "matching/mirrors.hpp"

#include <fmt/format.h>

#include "rankwise/detail/text.hpp"

namespace rankwise::sim {
namespace {

bool moves_the_same(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && a.dtype() == b.dtype() && a.device() == b.device();
}

/// Returns the absent peer's end of `transfer`. It has its own copy of the mirror's data, but the
/// name of `transfer`, since nothing says that the peer names its tensors as this rank does.
PostedCall peers_end(const Operation& transfer, const PostedCall& mirror, Origin origin) {
  Group group = *transfer.group;
  Operation call = *mirror.call;
  call.peer = std::exchange(group.rank, transfer.peer);
  call.group = std::make_shared<const Group>(std::move(group));
  call.in = call.out = call.in.clone().named(transfer.in.name());
  call.times = nullptr;
  PostedCall posted = mirror;
  posted.request = std::make_shared<Request>(std::vector{std::move(call)}, /*blocking=*/false);
  posted.call = &posted.request->operations().front();
  posted.origin = origin;
  return posted;
}

}  // namespace

std::vector<PostedCall> Mirrors::add(const PostedCall& transfer,
                                     const detail::PlayedRanks& played) {
  const Operation& call = *transfer.call;
  const Group& group = *call.group;
  OpenTransfer own{transfer, kernels_, !played.contains(group.global_rank(call.peer))};
  const CallKind other_kind = call.kind == CallKind::Send ? CallKind::Recv : CallKind::Send;
  const int opposite = (2 * group.rank - call.peer + group.size()) % group.size();

  std::vector<PostedCall> made;
  for (const int peer : {opposite, call.peer}) {
    const auto found = open_.find({call.channel, other_kind, peer, call.number});
    if (found == open_.end()) continue;
    OpenTransfer& other = found->second;
    if (!moves_the_same(call.in, other.posted.call->in)) continue;
    const Origin origin = peer == call.peer ? Origin::Exchange : Origin::Ring;
    if (origin == Origin::Exchange && (other.kernels != kernels_ || transfer.request->blocking()))
      continue;
    if (std::exchange(other.needs_mirror, false))
      made.push_back(peers_end(*other.posted.call, transfer, origin));
    if (std::exchange(own.needs_mirror, false))
      made.push_back(peers_end(call, other.posted, origin));
  }
  open_.emplace(Key(call.channel, call.kind, call.peer, call.number), std::move(own));
  return made;
}

void Mirrors::remove(const Operation& call) {
  open_.erase({call.channel, call.kind, call.peer, call.number});
}

void require_mirrors(const detail::Reports& reports, const detail::PlayedRanks& played) {
  for (const auto& [rank, report] : reports) {
    for (const detail::OpenCall& open : report.calls) {
      const detail::Signature& call = open.call;
      if (!open.awaited || open.held_by || !call.is_transfer() || played.contains(call.peer))
        continue;
      const bool sends = call.kind == CallKind::Send;
      throw UsageError(
          fmt::format("rank {0} waits for its {1} {2} rank {3} at {4}, but rank {3} is not played\n"
                      "hint: add rank {3} to the ranks to play; a transfer needs both its ends "
                      "played, unless a {5} of the same size mirrors it, as in a ring, and both "
                      "start before either is waited for",
                      rank, detail::name_of(call.kind), sends ? "to" : "from", call.peer,
                      detail::location_of(call.file, call.line), sends ? "recv" : "send"),
          {rank});
    }
  }
}

}  // namespace rankwise::sim
