// Works out which member sends which elements to which, so that a new generation gets the state of
// the last commit. Rank 0 plans for all. Only the code in elastic/ uses it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "elastic/state_keeper.hpp"

namespace rankwise::train {

/// The elements that a kept piece shares with a wanted one. The two members may be the same.
struct Move {
  std::string name;
  int source = 0;
  int target = 0;
  Piece kept;
  Piece wanted;
};

/// One member's part of a restore.
struct RestorePlan {
  /// The step of the kept state, if all of it is there.
  std::optional<std::int64_t> step;
  /// Says what is lost, if the run may have had a state that cannot be restored.
  std::string loss;
  /// The moves from and to this member. Both ends have those of a pair in the same order.
  std::vector<Move> moves;
  /// The entries that no member has kept, and that may be missing.
  std::vector<std::string> missing;
};

/// Collective: returns this member's part. The pieces of the members' states must tile each tensor,
/// as they did when they were kept. All members throw a MismatchError if a tensor has another dtype
/// or shape than the kept one, or if the kept steps differ, and a UsageError if a state is torn.
RestorePlan plan_restore(const detail::HelperCall& call, const MemberRecord& record,
                         const State& state);

}  // namespace rankwise::train
