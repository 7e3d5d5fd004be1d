// A call costs a latency for each round of a tree, plus the time that its busiest member needs to
// move its bytes. Calls that overlap do not slow each other.

#include <algorithm>
#include <bit>
#include <cmath>

#include "meeting.hpp"
#include "rankwise/detail/slots.hpp"

namespace rankwise::sim {
namespace {

/// The bytes that one member sends or receives, whichever is more.
double traffic(const Operation& call) {
  const auto in = static_cast<double>(call.in.bytes());
  const auto out = static_cast<double>(call.out.bytes());
  const double members = call.group->size();
  switch (call.kind) {
    case CallKind::AllReduce:
      return 2 * in * (members - 1) / members;
    case CallKind::AllGather:
    case CallKind::ReduceScatter:
    case CallKind::Gather:
    case CallKind::Scatter:
      return std::abs(in - out);  // All but its own slot.
    case CallKind::AllToAll:
      return std::max(in, out) -
             static_cast<double>(detail::Slots::outgoing(call)[call.group->rank].bytes());
    default:
      return in;
  }
}

}  // namespace

std::chrono::duration<double> cost(const Meeting& meeting, const Config::Cluster& cluster) {
  if (meeting.size() == 1) return {};
  const auto depth = static_cast<int>(std::bit_width(meeting.size() - 1));
  const int rounds = meeting.front().call->kind == CallKind::AllReduce ? 2 * depth : depth;
  double bytes = 0;
  for (const Posted& posted : meeting) bytes = std::max(bytes, traffic(*posted.call));
  // Never nothing, or a loop of such calls would stop the clock for all other ranks.
  return std::max<std::chrono::duration<double>>(
      rounds * cluster.latency + std::chrono::duration<double>(bytes / cluster.bandwidth),
      std::chrono::nanoseconds(1));
}

}  // namespace rankwise::sim
