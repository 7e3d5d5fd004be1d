// The part of the scheduler that takes a call from its posting to its end. A match moves its data
// at one instant, and its flow takes time on the network. Usually the data moves when the flow
// ends. For a rank that runs ahead of its calls, it moves as soon as the calls are matched.

#include <algorithm>

#include "scheduler/world.hpp"

namespace rankwise::sim {

void World::post(PostedCall posted) {
  rank_states_[posted.rank()].last_call = detail::signature_of(*posted.call);
  if (posted.call->kind == CallKind::WaitSignal) return post_wait(std::move(posted));
  std::vector<Flow*> flows;
  for (Match& match : matcher_.post(std::move(posted))) {
    Flow& flow = traffic_.add(std::move(match), now_, jitter_);
    if (traffic_.try_start(flow)) schedule_phase_end(flow);
    flows.push_back(&flow);
  }
  for (const Flow* flow : flows) {
    check_agreement(flow->match);
    if (has_absent_members(flow->match)) check_absent_members(flow->match);
    check_no_shared_memory(flow->match, [&](int rank) -> const OriginalRequests& {
      return rank_states_[rank].originals;
    });
  }
  for (Flow* flow : flows) {
    if (std::ranges::any_of(flow->match, &PostedCall::completes_early)) complete_early(*flow);
  }
}

void World::set_ready(RequestTiming& timing, Time time) {
  timing.ready = time;
  for (const std::uint64_t id : timing.flows) {
    Flow* flow = traffic_.find(id);
    if (flow == nullptr) continue;  // The world has failed.
    --flow->unready;
    flow->earliest = std::max(flow->earliest, time);
    if (traffic_.try_start(*flow)) schedule_phase_end(*flow);
  }
}

std::vector<Slowdown> World::slowdowns_of(const Flow& flow) const {
  if (config_.faults.empty()) return {};
  return faults_.slowdowns(ids_of(flow.match));
}

std::vector<int> World::ids_of(const Match& match) const {
  std::vector<int> ids = participants_of(match);
  for (int& id : ids) id = ids_[id];
  return ids;
}

Time World::phase_end_time(const Flow& flow) const {
  const Work work = flow.left * flow.contention;
  return std::max(now_, finish_time(flow.since, work, slowdowns_of(flow)));
}

void World::schedule_phase_end(Flow& flow) {
  phase_ends_[&flow] = add_event(phase_end_time(flow), flow.match.front().rank(), &flow);
}

void World::end_phase(Flow& flow) {
  // A fault that began after this event was scheduled may have delayed the end.
  if (phase_end_time(flow) > now_) return schedule_phase_end(flow);
  if (flow.phase == Flow::Phase::Latency && flow.transmission > Work()) {
    traffic_.start_transmission(flow, now_);
    report_transmission(flow, /*begins=*/true);
    return schedule_phase_end(flow);
  }
  if (flow.phase == Flow::Phase::Transmission) report_transmission(flow, /*begins=*/false);
  move_data_of(flow);
  Match match = flow.match;
  for (const PostedCall& member : match) {
    if (!member.call->times) continue;
    CallTimes& times = *member.call->times;
    times = {flow.began, now_, flow.algorithm, times.reached};
  }
  phase_ends_.erase(&flow);
  if (Flow* next = traffic_.remove(flow, now_); next != nullptr && traffic_.try_start(*next))
    schedule_phase_end(*next);
  for (PostedCall& member : match) end_call(member);
  if (const Operation& call = *match.front().call; call.kind == CallKind::Signal)
    try_signal_wait(call.group->global_rank(call.peer));
}

void World::update_contention() {
  for (const auto& [flow, contention] : traffic_.take_changes()) {
    const Work done = work_done(flow->since, now_, slowdowns_of(*flow)) / flow->contention;
    flow->left = std::max(flow->left - done, Work());
    flow->since = std::max(flow->since, now_);  // The clock may have gone back.
    flow->contention = contention;
    events_.erase(phase_ends_.at(flow));
    schedule_phase_end(*flow);
  }
}

void World::move_data_of(Flow& flow) {
  if (std::exchange(flow.data_moved, true)) return;
  move_data(flow.match, seed_);
  owner_write_check_.match_ended(flow.match);
  peer_race_check_.match_ended(flow.match);
  for (const PostedCall& member : flow.match) {
    if (Faults* faults = rank_states_[member.rank()].faults)
      faults->corrupt(*member.call, flow.match);
  }
}

void World::complete_early(Flow& flow) {
  move_data_of(flow);
  for (PostedCall& member : flow.match) {
    if (member.completes_early()) complete(member);
  }
}

void World::begin_hold(int rank) {
  const RankState& state = rank_states_[rank];
  if (state.park_reason != ParkReason::Hold) return;
  RequestTiming& timing = *state.awaited_timing;
  timing.completes_early = true;
  for (const std::uint64_t id : timing.flows) {
    Flow* flow = traffic_.find(id);
    if (flow == nullptr) continue;
    move_data_of(*flow);
    const auto own = std::ranges::find(flow->match, rank, &PostedCall::rank);
    complete(*own);
  }
}

void World::complete(PostedCall& posted, const std::exception_ptr& error) {
  ++progress_.steps;
  if (!std::exchange(posted.completed, true)) posted.request->complete(error);
  RankState& state = rank_states_[posted.rank()];
  state.mirrors.remove(*posted.call);
  if (state.park_reason != ParkReason::Wait && state.park_reason != ParkReason::Hold) return;
  const bool awaits_time = state.park_reason == ParkReason::Wait && state.awaited_timing != nullptr;
  if (awaits_time ? state.awaited_timing->end.has_value() : state.awaited->finished())
    make_ready(posted.rank());
}

void World::end_call(PostedCall& posted, const std::exception_ptr& error) {
  if (posted.origin != Origin::Program) return;  // Its timing belongs to the call that it copies.
  if (RequestTiming* timing = posted.timing.get()) {
    timing->latest_end = std::max(timing->latest_end, now_);
    if (++timing->ended_calls == posted.request->operations().size())
      end_request(*timing, timing->latest_end, error != nullptr);
    if (timing->follows_gpu) {
      --rank_states_[posted.rank()].gpu_calls;
      schedule_kernel_end(posted.rank());
    }
  }
  complete(posted, error);
}

}  // namespace rankwise::sim
