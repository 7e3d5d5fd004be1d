// Carries out the moves of a restore, from the members' kept pieces into their states. Only the
// code in elastic/ and its tests use it.
#pragma once

#include <cstdint>
#include <vector>

#include "elastic/restore_plan.hpp"

namespace rankwise::train {

/// No message of a restore is larger, so a member needs a few times this much memory for it.
constexpr std::int64_t kRestoreMessageBytes = std::int64_t{4} << 20;

/// Makes this member's transfers of `moves` on `world`, and fills the tensors of its state. It does
/// not change `kept`, so a restore that fails can be made again.
void exchange_pieces(const ProcessGroup& world, const std::vector<Move>& moves,
                     const KeptState& kept, const State& state, const CallSite& site);

}  // namespace rankwise::train
