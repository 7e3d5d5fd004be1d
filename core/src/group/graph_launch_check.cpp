// Implements GraphLaunchCheck. The graph owns the object, through its prologue.

#include "group/graph_launch_check.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "group/member.hpp"
#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/graph_prologue.hpp"

namespace rankwise::detail {

void GraphLaunchCheck::add(const Member& member, const Operation& call, const Stream& stream) {
  const std::uint64_t capture = cuda().capture_id(stream).value_or(0);
  std::weak_ptr<GraphLaunchCheck>& latest = member.rank()->latest_graph_check();
  std::shared_ptr<GraphLaunchCheck> check = latest.lock();
  if (!check || check->capture_ != capture) {
    latest = check = std::make_shared<GraphLaunchCheck>(capture);
    add_graph_prologue(
        [check](const Stream&, const CallSite& site) { check->before_launch(site); });
  }
  const Series series = series_of(call);
  if (std::ranges::count(check->calls_, series, &FirstCall::series) > 0) return;
  check->calls_.push_back(
      {group_of(member.host_only()), series, call.kind, call.peer,
       Tensor::zeros({0, static_cast<std::int64_t>(call.number)})
           .named(fmt::format("launch of the graph with call #{}", call.number))});
}

// All the calls start before any is waited for, as the transfers among them may form a ring.
void GraphLaunchCheck::before_launch(const CallSite& site) const {
  Rank& rank = Rank::of(calls_.front().group);
  const RankLock::Guard guard(rank.lock(), {.function = "Graph::launch", .site = site});
  rank.prepare_graph_launch();
  std::vector<CommHandle> handles;
  handles.reserve(calls_.size());
  for (const auto& [group, series, kind, peer, mark] : calls_) {
    handles.push_back(kind == CallKind::Send   ? group.isend(mark, peer, site)
                      : kind == CallKind::Recv ? group.irecv(mark, peer, site)
                                               : group.iallreduce(mark, ReduceOp::Sum, site));
  }
  for (const CommHandle& handle : handles) rank.wait_in_background(handle);
}

}  // namespace rankwise::detail
