// Picks one owner among the members that hold replicas of the same piece of a tensor. Checkpoints
// uses it to write each piece once, and GradientGuard to count each element once in the norm.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "parameters/parts.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/detail/util/splitmix.hpp"

namespace rankwise::train {

/// Describes a piece of a named tensor that this member holds.
struct NamedPiece {
  std::string name;
  DType dtype;
  Piece piece;
  std::uint64_t fingerprint = 0;  ///< A hash of the contents, by which replicas are compared.
};

/// What a member learns about one of its pieces.
struct Ownership {
  bool owned = false;        ///< Whether this member is its owner.
  std::int64_t holders = 0;  ///< The number of members that hold it.
  std::int64_t id = 0;       ///< A number that is the same on all of them, and no other piece has.
};

/// Returns a holder's term of a sum over all members and pieces, modulo 2^64, that is 0 if all
/// replicas have equal fingerprints. The owner takes away what the other holders add.
inline std::uint64_t replica_term(const Ownership& ownership, std::uint64_t fingerprint) {
  const std::uint64_t hash = detail::splitmix64(fingerprint + ownership.id);
  return ownership.owned ? hash - hash * ownership.holders : hash;
}

/// Collective: picks one owner for each distinct piece, so that all members own about the same
/// number of bytes. Returns the ownership of each of `named_pieces`.
///
/// All members throw a MismatchError if they disagree on a tensor's dtype or shapes, if its
/// pieces leave a gap or overlap, or if replicas have different fingerprints. Where the simulator
/// plays only some ranks, the others' pieces are unknown, so each member owns all of its own.
std::vector<Ownership> assign_owners(const detail::HelperCall& call,
                                     const std::vector<NamedPiece>& named_pieces);

}  // namespace rankwise::train
