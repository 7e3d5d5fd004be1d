// Implements MembershipNetwork.

#include "elastic/membership_network.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/util/units.hpp"

namespace rankwise::sim {

using detail::Decision;
using detail::Peer;
using detail::Report;
using detail::View;

namespace {

/// The protocol repeats its messages a few times in each patience(), which is normally a second.
/// Waiting out a timeout of many hours would then take too many events. So the simulator lengthens
/// patience() until a timeout holds at most this many of them.
constexpr int kMaxPatiencesInTimeout = 3600;

Decision dropped(std::string reason) {
  return {.kind = Decision::Kind::Dropped, .reason = std::move(reason)};
}

}  // namespace

MembershipNetwork::MembershipNetwork(const Config& job)
    : timeout_(job.timeout), faults_(job.sim.faults), random_(job.seed) {
  Config config = job;
  const int founders = config.world_size.emplace(job.world_size.value_or(1));
  config.intervals.survey = std::max(config.intervals.survey, timeout_ / kMaxPatiencesInTimeout);
  const int processes = detail::count_member_ids(job, founders);
  for (int i = 0; i < processes; ++i) {
    Process& process = processes_.emplace_back();
    if (i < founders) process.id = i;
    process.protocol.emplace(
        config, Peer{std::to_string(i), process.id},
        [this, i](const std::string& address, const detail::MembershipMessage& message) {
          send(i, address, message);
        });
    if (i >= founders) continue;
    process.phase = Phase::Due;
    add(now_, {i, Report()});
    watch_crash(i);
  }
  patience_ = processes_.front().protocol->patience();
}

// What the job asks for.

void MembershipNetwork::report(int process, Report report, Time time) {
  Process& own = processes_[process];
  if (own.phase == Phase::Ended) return;
  own.phase = Phase::Working;
  own.decision.reset();
  own.start_error = nullptr;
  add(time, {process, std::move(report)});
}

void MembershipNetwork::exit(int process) { end(process, dropped("its thread has ended")); }

void MembershipNetwork::run() {
  while (!has_result_) {
    if (std::ranges::none_of(processes_, [&](const Process& own) { return can_act(own); })) {
      for (int i = 0; i < process_count(); ++i) {
        const int id = processes_[i].id;
        end(i,
            dropped(id == detail::kNewcomer
                        ? "the job has ended before this newcomer started"
                        : fmt::format("member {} was lost: a fault has stalled it for ever", id)));
      }
      break;
    }
    if (events_.empty()) throw_protocol_error("a process waits, and no message or tick is due");
    process_first_event();
  }
  has_result_ = false;
}

const std::optional<Decision>& MembershipNetwork::decision(int process) const {
  return processes_[process].decision;
}

std::exception_ptr MembershipNetwork::start_error(int process) const {
  return processes_[process].start_error;
}

std::optional<View> MembershipNetwork::start_world() {
  const View* view = generations_.unstarted();
  const auto is_ready = [&](const Peer& member) {
    return is_connecting(member, view->number) && !has_crashed(processes_[process_of(member)]);
  };
  if (view == nullptr || !std::ranges::all_of(view->members, is_ready)) return std::nullopt;
  for (const Peer& member : view->members) {
    Process& own = processes_[process_of(member)];
    own.phase = Phase::Working;
    own.protocol->world_started();
  }
  generations_.start_world();
  past_start_ = true;
  return *view;
}

bool MembershipNetwork::has_newcomers(int process, Time time) {
  while (!events_.empty() && std::get<Time>(events_.begin()->first) <= time) {
    // The crash of a rank is left to its world, which it ends.
    const Event& next = events_.begin()->second;
    const int id = processes_[next.process].id;
    if (std::holds_alternative<Crash>(next.what) && generations_.is_in_world(id) &&
        faults_.of(id).crash_time() <= time)
      return false;
    process_first_event();
  }
  now_ = std::max(now_, time);
  return processes_[process].protocol->has_newcomers(read_clock(processes_[process]));
}

void MembershipNetwork::end_world(Time time, FaultTable& faults) {
  for (const Peer& member : generations_.latest().members) {
    faults_.of(member.id) = faults.of(member.id);
    faults_.of(member.id).forget_calls();
    watch_crash(process_of(member));
  }
  generations_.end_world(time);
}

// Events.

void MembershipNetwork::add(Time time, Event event) {
  if (time == kNever) return;
  const std::uint64_t order = std::holds_alternative<Crash>(event.what)    ? 0
                              : std::holds_alternative<Report>(event.what) ? 1
                                                                           : random_() | 2U;
  events_.emplace(EventKey(std::max(time, now_), order, ++events_added_), std::move(event));
}

void MembershipNetwork::process_first_event() {
  auto entry = events_.extract(events_.begin());
  now_ = std::get<Time>(entry.key());
  Event& event = entry.mapped();
  const int process = event.process;
  const Process& own = processes_[process];
  if (own.phase == Phase::Ended) {
    if (const auto* arrival = std::get_if<Arrival>(&event.what))
      transmit(process, {arrival->sender, Refusal{process}});
    return;
  }
  if (!std::holds_alternative<Crash>(event.what)) {
    if (const Time resume = resume_time(own); resume > now_) return add(resume, std::move(event));
    pass_to_protocol(event);
    if (!has_crashed(own)) follow_protocol(process);
  }
  if (has_crashed(own)) crash(process);
}

void MembershipNetwork::pass_to_protocol(Event& event) {
  Process& own = processes_[event.process];
  detail::Membership& protocol = own.protocol.value();
  const Time clock = read_clock(own);
  if (auto* report = std::get_if<Report>(&event.what)) {
    own.phase = Phase::Deciding;
    last_progress_ = now_;
    protocol.report(std::move(*report), clock);
  } else if (const auto* arrival = std::get_if<Arrival>(&event.what)) {
    protocol.receive(arrival->message, clock);
  } else if (const auto* refusal = std::get_if<Refusal>(&event.what)) {
    protocol.refused(std::to_string(refusal->dead), clock);
  } else if (const auto* death = std::get_if<FounderDeath>(&event.what)) {
    protocol.founder_died(death->id, clock);
  } else if (const auto* timeout = std::get_if<StartTimeout>(&event.what)) {
    time_out_start(event.process, timeout->generation);
  } else {
    own.has_tick = false;
    if (protocol.needs_ticks()) protocol.tick(clock);
  }
}

void MembershipNetwork::follow_protocol(int process) {
  Process& own = processes_[process];
  const detail::Membership& protocol = own.protocol.value();
  if (own.phase == Phase::Deciding) {
    if (const std::optional<Decision> decision = protocol.decision())
      take_decision(process, *decision);
  }
  if (own.phase == Phase::Connecting) {
    if (const std::optional<std::vector<int>> dead = protocol.why_generation_ended())
      abort_start(process, *dead, dead->empty() ? "a member has left it" : "a member has died");
  }
  if (protocol.needs_ticks() && !std::exchange(own.has_tick, true))
    add(now_ + tick_period(), {process, Tick()});
}

void MembershipNetwork::take_decision(int process, const Decision& decision) {
  if (decision.kind != Decision::Kind::Next) return end(process, decision);
  generations_.add(decision.view, now_);
  Process& own = processes_[process];
  own.phase = Phase::Connecting;
  own.decision = decision;
  const auto member =
      std::ranges::find(decision.view.members, std::to_string(process), &Peer::address);
  if (member == decision.view.members.end())
    throw_protocol_error("a process was given a generation that does not list it");
  if (std::exchange(own.id, member->id) != member->id) watch_crash(process);
  add(now_ + timeout_, {process, StartTimeout{decision.view.number}});
  has_result_ = true;
  last_progress_ = now_;
}

void MembershipNetwork::abort_start(int process, const std::vector<int>& lost,
                                    const std::string& reason) {
  Process& own = processes_[process];
  const View& view = own.decision.value().view;
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(view.members); ++rank) {
    if (std::ranges::find(lost, view.members[rank].id) != lost.end()) ranks.push_back(rank);
  }
  own.start_error = std::make_exception_ptr(detail::MembershipChange(
      fmt::format("the world of generation {} cannot start, as {}", view.number, reason), ranks));
  own.phase = Phase::Aborted;
  has_result_ = true;
}

void MembershipNetwork::time_out_start(int process, int generation) {
  const Process& own = processes_[process];
  if (own.phase != Phase::Connecting || own.decision.value().view.number != generation) return;
  std::vector<int> missing;
  for (const Peer& member : own.decision.value().view.members) {
    if (!is_connecting(member, generation)) missing.push_back(member.id);
  }
  abort_start(process, missing,
              fmt::format("a member has not come within {}", detail::format_duration(timeout_)));
}

bool MembershipNetwork::is_connecting(const Peer& member, int generation) const {
  const Process& other = processes_[process_of(member)];
  return other.phase == Phase::Connecting && other.decision.value().view.number == generation;
}

// Ticks become rarer while nothing happens, to save events. They still come twice in each
// patience(), or else the members would take their leader for lost.
Time MembershipNetwork::tick_period() const {
  return std::max(Time(1), std::clamp((now_ - last_progress_) / 32, patience_ / 10, patience_ / 2));
}

Time MembershipNetwork::read_clock(Process& process) {
  std::vector<Slowdown> stalls;
  if (process.id != detail::kNewcomer) stalls = faults_.of(process.id).stalls();
  const Work ran = work_done(std::exchange(process.clock_read, now_), now_, stalls);
  return process.clock += std::chrono::duration_cast<Time>(ran);
}

// The network.

void MembershipNetwork::send(int sender, const std::string& address,
                             const detail::MembershipMessage& message) {
  const Process& own = processes_[sender];
  if (has_crashed(own)) return;
  if (own.id != detail::kNewcomer && own.phase != Phase::Working) {
    faults_.of(own.id).record_message(now_);
    if (has_crashed(own)) return;
  }
  const std::optional<int> receiver =
      address == detail::kRendezvous ? rendezvous() : std::stoi(address);
  if (receiver) transmit(sender, {*receiver, Arrival{sender, message}});
}

// A message that is on its way when a stall or a cut begins arrives after that has ended.
void MembershipNetwork::transmit(int sender, Event event) {
  const Process& from = processes_[sender];
  const Process& to = processes_[event.process];
  const std::array ids{from.id, to.id};
  if (faults_.cuts(ids, now_)) return;
  std::vector<Slowdown> slowdowns = faults_.slowdowns(ids);
  // A process that was frozen when it ended does not hold up its host's refusals.
  if (from.phase == Phase::Ended || to.phase == Phase::Ended) slowdowns.clear();
  add(finish_time(now_, draw_latency(), slowdowns), std::move(event));
}

// Most latencies are near 50 us, and a few are 20 times as long, which reorders the messages.
Time MembershipNetwork::draw_latency() {
  if (!past_start_ && now_ == Time::zero()) return Time::zero();
  const Time least =
      std::min<Time>(std::chrono::microseconds(50), std::min(patience_, timeout_) / 1000);
  const auto draw = static_cast<std::int64_t>(random_() % 1000);
  return Time(1) + least + 20 * least * (draw * draw * draw) / 1'000'000'000;
}

std::optional<int> MembershipNetwork::rendezvous() {
  const auto may_hold = [&](int process) {
    return processes_[process].phase != Phase::Ended && processes_[process].protocol->takes_part();
  };
  if (rendezvous_ && !may_hold(*rendezvous_)) rendezvous_.reset();
  for (int i = 0; !rendezvous_ && i < process_count(); ++i) {
    if (may_hold(i) && resume_time(processes_[i]) == now_) rendezvous_ = i;
  }
  return rendezvous_;
}

// Faults.

void MembershipNetwork::watch_crash(int process) {
  add(faults_.of(processes_[process].id).crash_time(), {process, Crash()});
}

bool MembershipNetwork::has_crashed(const Process& process) {
  return process.id != detail::kNewcomer && faults_.of(process.id).crash_time() <= now_;
}

Time MembershipNetwork::resume_time(const Process& process) {
  return process.id == detail::kNewcomer ? now_ : faults_.of(process.id).resume_time(now_);
}

// A process that is frozen for ever still counts if its crash is due, because that crash has yet to
// be processed.
bool MembershipNetwork::can_act(const Process& process) {
  if (process.phase == Phase::Unused || process.phase == Phase::Ended) return false;
  if (process.id == detail::kNewcomer) return process.phase != Phase::Due;
  return resume_time(process) != kNever || has_crashed(process);
}

void MembershipNetwork::crash(int process) {
  if (processes_[process].phase == Phase::Ended) return;
  const int id = processes_[process].id;
  Faults& faults = faults_.of(id);
  if (faults.take_crash(now_)) crashes_.push_back(id);
  end(process, dropped(fmt::format("member {} was lost: a fault crashed it at {}", id,
                                   detail::format_duration(faults.crash_time()))));
  for (const Time time : faults.restart_times()) {
    const auto unused = std::ranges::find(processes_, Phase::Unused, &Process::phase);
    if (unused == processes_.end()) break;
    unused->phase = Phase::Due;
    add(time, {static_cast<int>(unused - processes_.begin()), Report()});
  }
  // The launcher knows the founders by their ranks, before they know each other's addresses.
  for (int i = 0; !generations_.has_had_world() && i < process_count(); ++i) {
    if (processes_[i].id != detail::kNewcomer) add(now_ + draw_latency(), {i, FounderDeath{id}});
  }
}

void MembershipNetwork::end(int process, Decision decision) {
  Process& own = processes_[process];
  if (own.phase == Phase::Ended) return;
  if (own.phase == Phase::Connecting) abort_start(process, {own.id}, decision.reason);
  own.phase = Phase::Ended;
  own.decision = std::move(decision);
  past_start_ = has_result_ = true;
  last_progress_ = now_;
  if (rendezvous_ == process) rendezvous();
}

}  // namespace rankwise::sim
