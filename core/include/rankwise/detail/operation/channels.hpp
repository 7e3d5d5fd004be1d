// Assigns the channels that keep unrelated calls from matching each other. Core and the built-in
// backends all take their channel numbers from here. The bits of a channel mean:
//
//   62      The NCCL backend's launch order. Such channels lay out the other bits in their own way.
//   48-60   For a signal, its slot plus one.
//   1-47    The group's id. Bit 46 of the id marks a group from Rank::make_group().
//   0       Set for a transfer that is part of a collective.

#pragma once

#include <cstdint>
#include <tuple>

#include "rankwise/detail/operation/signature.hpp"

namespace rankwise::detail {

constexpr std::uint64_t kLaunchOrderChannels = std::uint64_t{1} << 62;
/// This bit is set in the id of a group that a framework such as PyTorch has formed without a
/// split. Splits count their ids up from 1, and never reach it.
constexpr std::uint64_t kKeyedGroups = std::uint64_t{1} << 46;

inline std::uint64_t transfer_channel(const Group& group) { return 2 * group.id; }
inline std::uint64_t collective_channel(const Group& group) { return 2 * group.id + 1; }
inline std::uint64_t slot_channel(const Group& group, int slot) {
  return transfer_channel(group) + ((slot + std::uint64_t{1}) << 48);
}

/// Identifies a sequence of calls that are numbered together and match in that order. For transfers
/// it is (channel, sender, receiver), and for collectives (group id, -1, -1). The sender and the
/// receiver are world ranks.
using Series = std::tuple<std::uint64_t, int, int>;

inline Series collectives_of(std::uint64_t group_id) { return {group_id, -1, -1}; }

inline Series series_of(CallKind kind, std::uint64_t channel, int rank, int peer) {
  if (is_outgoing(kind)) return {channel, rank, peer};
  return is_transfer(kind) ? Series(channel, peer, rank) : collectives_of(channel);
}

inline Series series_of(const Operation& call) {
  const Group& group = *call.group;
  return series_of(call.kind, call.is_transfer() ? call.channel : group.id, group.global_rank(),
                   group.global_rank(call.peer));
}

}  // namespace rankwise::detail
