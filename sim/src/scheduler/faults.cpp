// Implements fault injection. Every fault but a crash and a flipped bit becomes a Slowdown. A stall
// and a cut link have an infinite factor.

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

}  // namespace

PeerError crash_error(int rank, std::string_view moment) {
  return PeerError(fmt::format("rank {} was lost: a fault crashed it at {}", rank, moment), {rank});
}

std::optional<Slowdown> Faults::ScheduledFault::slowdown() const {
  if (!begin || fault.kind == Crash || fault.kind == FlipBit || fault.kind == Preempt)
    return std::nullopt;
  return Slowdown{*begin, fault.duration ? *begin + *fault.duration : kNever,
                  fault.factor.value_or(std::numeric_limits<double>::infinity())};
}

bool Faults::ScheduledFault::in_effect(Time time) const {
  const std::optional<Slowdown> span = slowdown();
  return span && span->begin <= time && time < span->end;
}

bool Faults::ScheduledFault::slows(std::span<const int> participants) const {
  if (!slowdown() || fault.kind == SlowRank || participants.front() == participants.back())
    return false;
  return !fault.peer || std::ranges::find(participants, *fault.peer) != participants.end();
}

void Faults::add(const Fault& fault) {
  scheduled_.push_back({fault});
  if (!fault.at_call) scheduled_.back().begin = fault.at_time.value_or(Time());
}

bool Faults::record_call(const Operation& call, Time now) {
  ++calls_;
  for (ScheduledFault& scheduled : scheduled_) {
    if (scheduled.fault.at_call == calls_) {
      if (scheduled.fault.kind == Crash) return true;
      scheduled.begin = now;
    }
    if (scheduled.fault.kind == FlipBit && scheduled.call_to_corrupt == nullptr &&
        scheduled.begin.value_or(kNever) <= now && can_be_flipped(call)) {
      scheduled.call_to_corrupt = &call;
    }
  }
  return false;
}

bool Faults::may_begin_within(std::size_t count) const {
  return std::ranges::any_of(scheduled_, [&](const ScheduledFault& scheduled) {
    const std::optional<std::int64_t>& at_call = scheduled.fault.at_call;
    if (at_call) return *at_call > calls_ && std::cmp_less_equal(*at_call - calls_, count);
    return scheduled.fault.kind == FlipBit && scheduled.call_to_corrupt == nullptr;
  });
}

Time Faults::crash_time() const {
  Time time = kNever;
  for (const ScheduledFault& scheduled : scheduled_) {
    if (scheduled.fault.kind == Crash) time = std::min(time, scheduled.begin.value_or(kNever));
  }
  return time;
}

bool Faults::preempted(Time time) const {
  return std::ranges::any_of(scheduled_, [&](const ScheduledFault& scheduled) {
    return scheduled.fault.kind == Preempt && scheduled.begin.value_or(kNever) <= time;
  });
}

Time Faults::resume_time(Time time) const {
  std::vector<Slowdown> stalls;
  for (const ScheduledFault& scheduled : scheduled_) {
    if (scheduled.fault.kind == Stall && scheduled.begin) stalls.push_back(*scheduled.slowdown());
  }
  return stalls.empty() ? time : finish_time(time, {}, stalls);
}

Time Faults::compute_end(Time start, Work work, std::vector<Slowdown> slowdowns) const {
  for (const ScheduledFault& scheduled : scheduled_) {
    if ((scheduled.fault.kind == Stall || scheduled.fault.kind == SlowRank) && scheduled.begin) {
      slowdowns.push_back(*scheduled.slowdown());
    }
  }
  return finish_time(start, work, slowdowns);
}

void Faults::add_slowdowns(std::span<const int> participants,
                           std::vector<Slowdown>& slowdowns) const {
  for (const ScheduledFault& scheduled : scheduled_) {
    if (scheduled.slows(participants)) slowdowns.push_back(*scheduled.slowdown());
  }
}

void Faults::add_blamed_ranks(std::span<const int> participants, Time time,
                              std::vector<int>& ranks) const {
  for (const ScheduledFault& scheduled : scheduled_) {
    if (!scheduled.slows(participants) || !scheduled.in_effect(time)) continue;
    ranks.push_back(scheduled.fault.rank);
    if (scheduled.fault.peer) ranks.push_back(*scheduled.fault.peer);
  }
}

std::string Faults::timeout_note(Time time) const {
  for (const ScheduledFault& scheduled : scheduled_) {
    if (!scheduled.in_effect(time)) continue;
    const Fault& fault = scheduled.fault;
    return fmt::format("\nnote: the fault {} is in effect on rank {}{}",
                       find_name(detail::kFaultKinds, fault.kind).value(), fault.rank,
                       fault.peer ? fmt::format(", toward rank {}", *fault.peer) : "");
  }
  return "";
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

}  // namespace rankwise::sim
