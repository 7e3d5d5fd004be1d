// Writes one member's file of a checkpoint. Only PendingSave uses it, on every member. It makes no
// communication call.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/format/manifest.hpp"

namespace rankwise::train {

/// The elements of one tensor that a member must write.
struct OwnedPiece {
  std::string name;
  Tensor elements;  ///< They are the state's own, without padding, or a copy of those.
  Piece piece;
  bool is_weight = false;
};

/// Writes `pieces` to the member's file in the folder `checkpoint`, syncs the file, and returns the
/// partial manifest that describes it. Without pieces, it writes no file. A tensor on a GPU is
/// copied to the host one chunk at a time.
Manifest write_pieces(const std::vector<OwnedPiece>& pieces, int member, std::int64_t step,
                      const fs::path& checkpoint, const CallSite& site);

}  // namespace rankwise::train
