// Implements fault injection. Every fault that lasts becomes a Slowdown. A stall, a cut link and a
// partition have an infinite factor.

#include "scheduler/faults.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <limits>
#include <utility>

#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/operation/access.hpp"

namespace rankwise::sim {
namespace {

using enum Fault::Kind;

/// Returns the memory that the call writes on its own rank.
std::vector<Tensor> outputs_of(const Operation& call) {
  std::vector<Tensor> outputs;
  for (const detail::Access& access : detail::accesses_of({&call, 1})) {
    if (access.writes) outputs.push_back(access.tensor);
  }
  return outputs;
}

/// Returns whether a FlipBit fault can apply to the call. An alltoall that only sends is skipped,
/// because a given receiver's output may hold none of its data. A put is skipped too, because it
/// has no receiving call.
bool can_be_flipped(const Operation& call) {
  if (call.internal.split_result || call.kind == CallKind::Put || call.group->size() == 1)
    return false;
  if (!outputs_of(call).empty()) return true;
  return call.kind != CallKind::AllToAll && !detail::accesses_of({&call, 1}).empty();
}

void flip(const std::vector<Tensor>& outputs, std::uint64_t bit) {
  // A bool has only one bit to flip. Any other value of its byte would be undefined behaviour.
  const std::uint64_t bits_in_byte = outputs.front().dtype() == DType::Bool ? 1 : CHAR_BIT;
  std::size_t total = 0;
  for (const Tensor& output : outputs) total += output.bytes();
  std::size_t byte = bit / bits_in_byte % total;
  auto output = outputs.begin();
  for (; byte >= output->bytes(); ++output) byte -= output->bytes();
  static_cast<std::byte*>(output->data())[byte] ^= std::byte{1} << (bit % bits_in_byte);
}

bool lists_id(std::span<const int> ids, int id) { return std::ranges::find(ids, id) != ids.end(); }

}  // namespace

detail::MembershipChange crash_error(int rank, std::string_view moment) {
  return detail::MembershipChange(
      fmt::format("rank {} was lost: a fault crashed it at {}", rank, moment), {rank});
}

std::optional<Slowdown> Faults::ScheduledFault::slowdown() const {
  if (!begin || crashes() || fault.kind == FlipBit || fault.kind == Preempt) return std::nullopt;
  return Slowdown{*begin, fault.duration ? *begin + *fault.duration : kNever,
                  fault.factor.value_or(std::numeric_limits<double>::infinity())};
}

bool Faults::ScheduledFault::in_effect(Time time) const {
  const std::optional<Slowdown> span = slowdown();
  return span && span->begin <= time && time < span->end;
}

bool Faults::ScheduledFault::crashes() const {
  return fault.kind == Crash || fault.kind == Restart;
}

bool Faults::ScheduledFault::is_on_side(int id) const {
  return id == fault.rank || lists_id(fault.side, id);
}

bool Faults::ScheduledFault::slows(std::span<const int> ids) const {
  if (!slowdown() || fault.kind == SlowRank || ids.front() == ids.back()) return false;
  if (fault.kind == Partition) {
    return std::ranges::any_of(ids,
                               [&](int id) { return is_on_side(id) != is_on_side(ids.front()); });
  }
  return lists_id(ids, fault.rank) && (!fault.peer || lists_id(ids, *fault.peer));
}

void Faults::add(const Fault& fault) {
  scheduled_.push_back({fault});
  if (!fault.at_call && !fault.at_message) scheduled_.back().begin = fault.at_time.value_or(Time());
}

bool Faults::record_call(const Operation& call, Time now) {
  ++calls_;
  bool crashes = false;
  for (ScheduledFault& scheduled : scheduled_) {
    if (scheduled.fault.at_call == calls_) {
      scheduled.begin = now;
      crashes = crashes || scheduled.crashes();
    }
    if (scheduled.fault.kind == FlipBit && scheduled.call_to_corrupt == nullptr &&
        scheduled.begin.value_or(kNever) <= now && can_be_flipped(call)) {
      scheduled.call_to_corrupt = &call;
    }
  }
  return crashes;
}

void Faults::record_message(Time now) {
  ++messages_;
  for (ScheduledFault& scheduled : scheduled_) {
    if (scheduled.fault.at_message == messages_) scheduled.begin = now;
  }
}

bool Faults::may_begin_within(std::size_t count) const {
  return std::ranges::any_of(scheduled_, [&](const ScheduledFault& scheduled) {
    const std::optional<std::int64_t>& at_call = scheduled.fault.at_call;
    if (at_call) return *at_call > calls_ && std::cmp_less_equal(*at_call - calls_, count);
    return scheduled.fault.kind == FlipBit && scheduled.begin &&
           scheduled.call_to_corrupt == nullptr;
  });
}

Time Faults::crash_time() const {
  Time time = kNever;
  for (const ScheduledFault& scheduled : scheduled_) {
    if (scheduled.crashes()) time = std::min(time, scheduled.begin.value_or(kNever));
  }
  return time;
}

bool Faults::take_crash(Time time) {
  return crash_time() != kNever && crash_time() <= time && !std::exchange(crash_taken_, true);
}

std::vector<Time> Faults::restart_times() const {
  std::vector<Time> times;
  for (const auto& [fault, begin, call] : scheduled_) {
    if (fault.kind == Restart && begin == crash_time())
      times.push_back(*begin + fault.duration.value_or(Time()));
  }
  return times;
}

bool Faults::preempted(Time time) const {
  return std::ranges::any_of(scheduled_, [&](const ScheduledFault& scheduled) {
    return scheduled.fault.kind == Preempt && scheduled.begin.value_or(kNever) <= time;
  });
}

std::vector<Slowdown> Faults::stalls() const {
  std::vector<Slowdown> stalls;
  for (const ScheduledFault& scheduled : scheduled_) {
    if (scheduled.fault.kind == Stall && scheduled.begin) stalls.push_back(*scheduled.slowdown());
  }
  return stalls;
}

Time Faults::resume_time(Time time) const {
  const std::vector<Slowdown> spans = stalls();
  return spans.empty() ? time : finish_time(time, {}, spans);
}

Time Faults::compute_end(Time start, Work work, std::vector<Slowdown> slowdowns) const {
  for (const ScheduledFault& scheduled : scheduled_) {
    if ((scheduled.fault.kind == Stall || scheduled.fault.kind == SlowRank) && scheduled.begin) {
      slowdowns.push_back(*scheduled.slowdown());
    }
  }
  return finish_time(start, work, slowdowns);
}

// If the rank's call has no output, as in a send, the bit is flipped in the output of the first
// played member that receives data.
void Faults::corrupt(const Operation& own, const Match& match) {
  const auto is_due = [&](const ScheduledFault& scheduled) {
    return scheduled.call_to_corrupt == &own;
  };
  for (const ScheduledFault& scheduled : scheduled_) {
    if (!is_due(scheduled)) continue;
    std::vector<Tensor> outputs = outputs_of(own);
    for (auto member = match.begin(); outputs.empty() && member != match.end(); ++member)
      outputs = outputs_of(*member->call);
    if (!outputs.empty()) flip(outputs, scheduled.fault.bit.value_or(0));
  }
  std::erase_if(scheduled_, is_due);
}

void Faults::forget_calls() {
  for (ScheduledFault& scheduled : scheduled_) scheduled.call_to_corrupt = nullptr;
}

FaultTable::FaultTable(std::span<const Fault> faults) {
  for (const Fault& fault : faults) {
    of(fault.rank).add(fault);
    named_.insert(fault.rank);
  }
}

std::vector<const FaultTable::ScheduledFault*> FaultTable::all() const {
  std::vector<const ScheduledFault*> faults;
  for (const int id : named_) {
    for (const ScheduledFault& scheduled : members_.at(id).scheduled_) faults.push_back(&scheduled);
  }
  return faults;
}

std::vector<Slowdown> FaultTable::slowdowns(std::span<const int> ids) const {
  std::vector<Slowdown> slowdowns;
  for (const ScheduledFault* scheduled : all()) {
    if (scheduled->slows(ids)) slowdowns.push_back(*scheduled->slowdown());
  }
  return slowdowns;
}

bool FaultTable::cuts(std::span<const int> ids, Time time) const {
  return std::ranges::any_of(all(), [&](const ScheduledFault* scheduled) {
    const Fault::Kind kind = scheduled->fault.kind;
    return (kind == CutLink || kind == Partition) && scheduled->in_effect(time) &&
           scheduled->slows(ids);
  });
}

std::vector<int> FaultTable::blamed(std::span<const int> ids, std::span<const int> world, Time time,
                                    bool only_worst) const {
  std::vector<const ScheduledFault*> active = all();
  std::erase_if(active, [&](const ScheduledFault* scheduled) {
    return !scheduled->slows(ids) || !scheduled->in_effect(time);
  });
  double worst = 1;
  for (const ScheduledFault* scheduled : active)
    worst = std::max(worst, scheduled->slowdown()->factor);
  std::vector<int> blamed;
  for (const ScheduledFault* scheduled : active) {
    if (only_worst && scheduled->slowdown()->factor < worst) continue;
    const Fault& fault = scheduled->fault;
    if (fault.kind != Partition) {
      blamed.push_back(fault.rank);
      if (fault.peer) blamed.push_back(*fault.peer);
      continue;
    }
    const auto is_apart = [&](int id) {
      return scheduled->is_on_side(id) != scheduled->is_on_side(world.front());
    };
    const bool blames_apart = 2 * std::ranges::count_if(world, is_apart) <= std::ssize(world);
    std::ranges::copy_if(ids, std::back_inserter(blamed),
                         [&](int id) { return is_apart(id) == blames_apart; });
  }
  return blamed;
}

std::string FaultTable::timeout_note(int id, Time time) const {
  for (const ScheduledFault* scheduled : all()) {
    const Fault& fault = scheduled->fault;
    if (!scheduled->in_effect(time) || (fault.rank != id && fault.kind != Partition)) continue;
    return fmt::format("\nnote: the fault {} is in effect on rank {}{}",
                       find_name(detail::kFaultKinds, fault.kind).value(), fault.rank,
                       fault.peer ? fmt::format(", toward rank {}", *fault.peer) : "");
  }
  return "";
}

}  // namespace rankwise::sim
