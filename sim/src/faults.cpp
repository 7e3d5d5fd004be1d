#include "faults.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <limits>

#include "rankwise/detail/access.hpp"

namespace rankwise::sim {
namespace {

using enum Fault::Kind;

bool has_output(const Operation& call) {
  return detail::writes(call) && call.out.numel() > 0 && call.out.data() != nullptr;
}

bool moves_data(const Operation& call) {
  if (call.kind == CallKind::Split || call.group->size() == 1) return false;
  return has_output(call) || (call.in.numel() > 0 && call.in.data() != nullptr);
}

void flip(const Tensor& tensor, std::uint64_t bit) {
  // A bool has one bit: any other value of its byte would be undefined.
  if (tensor.dtype() == DType::Bool) bit = bit % tensor.numel() * CHAR_BIT;
  static_cast<std::byte*>(tensor.data())[bit / CHAR_BIT % tensor.bytes()] ^= std::byte{1}
                                                                             << (bit % CHAR_BIT);
}

}  // namespace

PeerError crash_error(int rank, std::string_view moment) {
  return PeerError(fmt::format("rank {} was lost: a fault crashed it at {}", rank, moment), {rank});
}

std::optional<Slowdown> Faults::Planned::slowdown() const {
  if (!begin || fault.kind == Crash || fault.kind == FlipBit) return std::nullopt;
  return Slowdown{*begin, fault.duration ? *begin + *fault.duration : kNever,
                  fault.factor.value_or(std::numeric_limits<double>::infinity())};
}

bool Faults::Planned::slows(const Meeting& meeting) const {
  if (!slowdown() || fault.kind == SlowRank || meeting.size() == 1) return false;
  return !fault.peer || std::ranges::find(meeting, *fault.peer, &Posted::rank) != meeting.end();
}

void Faults::add(const Fault& fault) {
  planned_.push_back({fault});
  if (!fault.at_call) planned_.back().begin = fault.at_time.value_or(Time());
}

bool Faults::note_call(const Operation& call, Time now) {
  ++calls_;
  for (Planned& planned : planned_) {
    if (planned.fault.at_call == calls_) {
      if (planned.fault.kind == Crash) return true;
      planned.begin = now;
    }
    if (planned.fault.kind == FlipBit && planned.victim == nullptr &&
        planned.begin.value_or(kNever) <= now && moves_data(call)) {
      planned.victim = &call;
    }
  }
  return false;
}

Time Faults::crash_time() const {
  Time time = kNever;
  for (const Planned& planned : planned_) {
    if (planned.fault.kind == Crash) time = std::min(time, planned.begin.value_or(kNever));
  }
  return time;
}

Time Faults::thaw(Time time) const {
  std::vector<Slowdown> stalls;
  for (const Planned& planned : planned_) {
    if (planned.fault.kind == Stall && planned.begin) stalls.push_back(*planned.slowdown());
  }
  return stalls.empty() ? time : finish_time(time, {}, stalls);
}

Time Faults::compute_end(Time start, Work work) const {
  std::vector<Slowdown> slowdowns;
  for (const Planned& planned : planned_) {
    if ((planned.fault.kind == Stall || planned.fault.kind == SlowRank) && planned.begin) {
      slowdowns.push_back(*planned.slowdown());
    }
  }
  return finish_time(start, work, slowdowns);
}

void Faults::add_slowdowns(const Meeting& meeting, std::vector<Slowdown>& slowdowns) const {
  for (const Planned& planned : planned_) {
    if (planned.slows(meeting)) slowdowns.push_back(*planned.slowdown());
  }
}

void Faults::add_holders(const Meeting& meeting, Time time, std::vector<int>& ranks) const {
  for (const Planned& planned : planned_) {
    if (!planned.slows(meeting)) continue;
    const auto [begin, end, factor] = *planned.slowdown();
    if (time < begin || time >= end || !std::isinf(factor)) continue;
    ranks.push_back(planned.fault.rank);
    if (planned.fault.peer) ranks.push_back(*planned.fault.peer);
  }
}

// A rank that only gives, as in a send, has the bit flipped at the first member that receives.
void Faults::corrupt(const Operation& own, const Meeting& meeting) {
  const auto is_due = [&](const Planned& planned) { return planned.victim == &own; };
  for (const Planned& planned : planned_) {
    if (!is_due(planned)) continue;
    const auto receiver = std::ranges::find_if(
        meeting, [](const Posted& posted) { return has_output(*posted.call); });
    flip(has_output(own) ? own.out : receiver->call->out, planned.fault.bit.value_or(0));
  }
  std::erase_if(planned_, is_due);
}

}  // namespace rankwise::sim
