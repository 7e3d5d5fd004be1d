// Implements ProcessGroup and Span. Each call has its arguments checked by a function of calls.hpp,
// and passes the resulting Operation to the group's Member.

#include "rankwise/process_group.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "group/calls.hpp"
#include "group/member.hpp"
#include "rankwise/detail/group/exact_reductions.hpp"
#include "rankwise/detail/group/host_only.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/detail/util/units.hpp"

namespace rankwise {
namespace {

Tensor allocate_gathered(const Tensor& in, int size, const CallSite& site) {
  return Tensor::zeros(in.shape().stacked(size), in.dtype(), in.device(), site).named(in.name());
}

}  // namespace

ProcessGroup detail::group_of(std::shared_ptr<Member> member) {
  return ProcessGroup(std::move(member));
}

int ProcessGroup::rank() const { return member_->group()->rank; }
int ProcessGroup::size() const { return member_->group()->size(); }
const std::string& ProcessGroup::name() const { return member_->group()->name; }
Device ProcessGroup::device() const { return member_->rank()->placement().device; }

ProcessGroup ProcessGroup::after(const Event& event) const {
  return detail::group_of(member_->after(event));
}

const std::shared_ptr<detail::Member>& detail::member_of(const ProcessGroup& group) {
  return group.member_;
}

ProcessGroup detail::host_only(const ProcessGroup& group) {
  return group_of(member_of(group)->host_only());
}

ProcessGroup detail::exact_reductions(const ProcessGroup& group) {
  return group_of(member_of(group)->exact_reductions());
}

int ProcessGroup::global_rank(int group_rank) const {
  if (group_rank < 0 || group_rank >= size()) {
    throw UsageError(fmt::format("global_rank({}): group {} has ranks 0 to {}", group_rank,
                                 detail::quote(name()), size() - 1));
  }
  return member_->group()->global_rank(group_rank);
}

std::optional<int> ProcessGroup::group_rank(int global_rank) const {
  if (const int world = member_->rank()->identity().size; global_rank < 0 || global_rank >= world) {
    throw UsageError(
        fmt::format("group_rank({}): the world has ranks 0 to {}", global_rank, world - 1));
  }
  const std::vector<int>& members = *member_->group()->members;
  // This spares the world a search.
  if (global_rank < size() && members[global_rank] == global_rank) return global_rank;
  const auto found = std::ranges::find(members, global_rank);
  if (found == members.end()) return std::nullopt;
  return static_cast<int>(found - members.begin());
}

std::chrono::nanoseconds ProcessGroup::now() const { return member_->rank()->now(); }

void ProcessGroup::elapse(std::chrono::nanoseconds duration) const {
  if (duration.count() < 0) {
    throw UsageError(
        fmt::format("elapse({}): time cannot run backward", detail::format_duration(duration)));
  }
  member_->rank()->elapse(duration);
}

Span::Span(const ProcessGroup& group, std::string_view name) {
  if (!detail::Rank::of(group).traced()) return;
  rank_ = detail::member_of(group)->rank();
  name_ = std::make_shared<const std::string>(name.substr(0, Tensor::kMaxNameBytes));
  start_ = group.now();
  rank_->begin_span(name_);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the trace replaces bad UTF-8, so it does not throw.
Span::~Span() {
  if (rank_) rank_->end_span(name_, start_);
}

std::optional<ProcessGroup> ProcessGroup::split(int color, int key, std::string name,
                                                CallSite site) const {
  std::optional<ProcessGroup> group = member_->split(color, key, name, std::move(site));
  if (group) member_->rank()->register_group(std::move(name), *group);
  return group;
}

Tensor ProcessGroup::allgather(const Tensor& in, CallSite site) const {
  Tensor out = allocate_gathered(in, size(), site);
  allgather(in, out, std::move(site));
  return out;
}

Tensor ProcessGroup::reduce_scatter(const Tensor& in, ReduceOp op, CallSite site) const {
  Operation call = calls::reduce_scatter(member_->at(site), in, op);
  Tensor out = call.out;
  member_->call(std::move(call));
  return out;
}

std::optional<Tensor> ProcessGroup::gather(const Tensor& in, int root, CallSite site) const {
  std::optional<Tensor> out;
  if (rank() == root) out = allocate_gathered(in, size(), site);
  gather(in, out.value_or(Tensor()), root, std::move(site));
  return out;
}

void ProcessGroup::allreduce(const Tensor& data, ReduceOp op, CallSite site) const {
  member_->call(CallKind::AllReduce, calls::allreduce, site, data, op);
}

CommHandle ProcessGroup::iallreduce(const Tensor& data, ReduceOp op, CallSite site) const {
  return member_->start(CallKind::AllReduce, calls::allreduce, site, data, op);
}

void ProcessGroup::reduce(const Tensor& data, ReduceOp op, int root, CallSite site) const {
  member_->call(CallKind::Reduce, calls::reduce, site, data, op, root);
}

CommHandle ProcessGroup::ireduce(const Tensor& data, ReduceOp op, int root, CallSite site) const {
  return member_->start(CallKind::Reduce, calls::reduce, site, data, op, root);
}

void ProcessGroup::broadcast(const Tensor& data, int root, CallSite site) const {
  member_->call(CallKind::Broadcast, calls::broadcast, site, data, root);
}

CommHandle ProcessGroup::ibroadcast(const Tensor& data, int root, CallSite site) const {
  return member_->start(CallKind::Broadcast, calls::broadcast, site, data, root);
}

void ProcessGroup::allgather(const Tensor& in, const Tensor& out, CallSite site) const {
  member_->call(CallKind::AllGather, calls::allgather, site, in, out);
}

CommHandle ProcessGroup::iallgather(const Tensor& in, const Tensor& out, CallSite site) const {
  return member_->start(CallKind::AllGather, calls::allgather, site, in, out);
}

void ProcessGroup::allgather(const Tensor& in, const Tensor& out, const Rows& rows,
                             CallSite site) const {
  member_->call(CallKind::AllGather, calls::allgather, site, in, out, rows);
}

CommHandle ProcessGroup::iallgather(const Tensor& in, const Tensor& out, const Rows& rows,
                                    CallSite site) const {
  return member_->start(CallKind::AllGather, calls::allgather, site, in, out, rows);
}

void ProcessGroup::reduce_scatter(const Tensor& in, const Tensor& out, ReduceOp op,
                                  CallSite site) const {
  member_->call(CallKind::ReduceScatter, calls::reduce_scatter, site, in, out, op);
}

CommHandle ProcessGroup::ireduce_scatter(const Tensor& in, const Tensor& out, ReduceOp op,
                                         CallSite site) const {
  return member_->start(CallKind::ReduceScatter, calls::reduce_scatter, site, in, out, op);
}

void ProcessGroup::reduce_scatter(const Tensor& in, const Tensor& out, const Rows& rows,
                                  ReduceOp op, CallSite site) const {
  member_->call(CallKind::ReduceScatter, calls::reduce_scatter, site, in, out, rows, op);
}

CommHandle ProcessGroup::ireduce_scatter(const Tensor& in, const Tensor& out, const Rows& rows,
                                         ReduceOp op, CallSite site) const {
  return member_->start(CallKind::ReduceScatter, calls::reduce_scatter, site, in, out, rows, op);
}

void ProcessGroup::gather(const Tensor& in, const Tensor& out, int root, CallSite site) const {
  member_->call(CallKind::Gather, calls::gather, site, in, out, root);
}

CommHandle ProcessGroup::igather(const Tensor& in, const Tensor& out, int root,
                                 CallSite site) const {
  return member_->start(CallKind::Gather, calls::gather, site, in, out, root);
}

void ProcessGroup::scatter(const Tensor& in, const Tensor& out, int root, CallSite site) const {
  member_->call(CallKind::Scatter, calls::scatter, site, in, out, root);
}

CommHandle ProcessGroup::iscatter(const Tensor& in, const Tensor& out, int root,
                                  CallSite site) const {
  return member_->start(CallKind::Scatter, calls::scatter, site, in, out, root);
}

void ProcessGroup::gather(const Tensor& in, const Tensor& out, const Rows& rows, int root,
                          CallSite site) const {
  member_->call(CallKind::Gather, calls::gather, site, in, out, rows, root);
}

CommHandle ProcessGroup::igather(const Tensor& in, const Tensor& out, const Rows& rows, int root,
                                 CallSite site) const {
  return member_->start(CallKind::Gather, calls::gather, site, in, out, rows, root);
}

void ProcessGroup::scatter(const Tensor& in, const Tensor& out, const Rows& rows, int root,
                           CallSite site) const {
  member_->call(CallKind::Scatter, calls::scatter, site, in, out, rows, root);
}

CommHandle ProcessGroup::iscatter(const Tensor& in, const Tensor& out, const Rows& rows, int root,
                                  CallSite site) const {
  return member_->start(CallKind::Scatter, calls::scatter, site, in, out, rows, root);
}

void ProcessGroup::alltoall(const Tensor& in, const Tensor& out, CallSite site) const {
  member_->call(CallKind::AllToAll, calls::alltoall, site, in, out);
}

CommHandle ProcessGroup::ialltoall(const Tensor& in, const Tensor& out, CallSite site) const {
  return member_->start(CallKind::AllToAll, calls::alltoall, site, in, out);
}

void ProcessGroup::alltoall(const Tensor& in, const Tensor& out, const Rows& send_rows,
                            const Rows& recv_rows, CallSite site) const {
  member_->call(CallKind::AllToAll, calls::alltoall, site, in, out, send_rows, recv_rows);
}

CommHandle ProcessGroup::ialltoall(const Tensor& in, const Tensor& out, const Rows& send_rows,
                                   const Rows& recv_rows, CallSite site) const {
  return member_->start(CallKind::AllToAll, calls::alltoall, site, in, out, send_rows, recv_rows);
}

void ProcessGroup::barrier(CallSite site) const {
  member_->call(CallKind::Barrier, calls::barrier, site);
}

CommHandle ProcessGroup::ibarrier(CallSite site) const {
  return member_->start(CallKind::Barrier, calls::barrier, site);
}

void ProcessGroup::send(const Tensor& data, int to, CallSite site) const {
  member_->call(CallKind::Send, calls::send, site, data, to);
}

CommHandle ProcessGroup::isend(const Tensor& data, int to, CallSite site) const {
  return member_->start(CallKind::Send, calls::send, site, data, to);
}

void ProcessGroup::recv(const Tensor& data, int from, CallSite site) const {
  member_->call(CallKind::Recv, calls::recv, site, data, from);
}

CommHandle ProcessGroup::irecv(const Tensor& data, int from, CallSite site) const {
  return member_->start(CallKind::Recv, calls::recv, site, data, from);
}

}  // namespace rankwise
