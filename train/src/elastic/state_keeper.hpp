// Keeps one member's pieces of a State, as of the last commit, for the next generation. Only the
// code in elastic/ uses it, on the rank's thread. It makes no communication call.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "parameters/parts.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/stream.hpp"
#include "rankwise/train/elastic_state.hpp"

namespace rankwise::train {

struct KeptPiece {
  Piece piece;
  Tensor elements;  ///< They are flat, and on the host unless they have no values.
};

/// What a member has left of the last generation in which it had the state.
struct KeptState {
  std::int64_t step = 0;
  std::map<std::string, KeptPiece> pieces;
  /// Whether an exception has left the last update, so that the state may be half updated.
  bool is_torn = false;
};

/// What a member remembers of its ElasticState objects for as long as it lives.
struct MemberRecord {
  std::optional<KeptState> kept;
  int generation = -1;  ///< The generation in which it last began to make such an object.
  /// Whether it knows that the run has no state in memory when no member has kept any. A newcomer
  /// cannot know that until it has been through a restore.
  bool knows_the_run = false;
};

/// Follows a State through the commits of one generation. From its first commit on, it stands for
/// the member's kept state, and its destructor fills that in.
class ElasticState::StateKeeper {
 public:
  /// Allocates a copy of each entry that may change between two commits.
  StateKeeper(const detail::HelperCall& call, State state, std::shared_ptr<MemberRecord> record);
  StateKeeper(const StateKeeper&) = delete;
  StateKeeper& operator=(const StateKeeper&) = delete;
  ~StateKeeper();

  /// On the simulator, throws a UsageError if an entry without a copy has changed since the last
  /// commit.
  void require_unchanged(const detail::HelperCall& call) const;
  /// Runs the update of a commit, after which the state is that of `step`.
  void run_update(const std::function<void()>& update, std::int64_t step, const CallSite& site);

 private:
  struct Followed {
    const std::string* name;
    const detail::StateEntry* entry;
    Tensor elements;             // The entry's own, without padding.
    std::optional<Tensor> copy;  // It is on the same device.
    std::uint64_t hash = 0;
  };

  std::map<std::string, KeptPiece> copy_to_host() const;

  State state_;
  std::shared_ptr<MemberRecord> record_;
  bool is_simulated_;
  std::vector<Followed> followed_;
  std::vector<Stream> streams_;         // For each real GPU, the stream of the last update.
  std::optional<KeptState> committed_;  // It has no pieces.
};

}  // namespace rankwise::train
