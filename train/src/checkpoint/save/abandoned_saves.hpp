// The background saves that a member of an elastic job had pending when its world failed. They go
// on without a world, so that they do not hold up the recovery. Only RankSaves uses this class, on
// the member's thread.
#pragma once

#include <chrono>
#include <cstdio>
#include <memory>
#include <utility>
#include <vector>

#include "checkpoint/save/pending_save.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::train {

/// Such a save still becomes a checkpoint if rank 0 has survived, and every lost member had written
/// its file. Otherwise it leaves nothing, and its error is only printed.
class AbandonedSaves {
 public:
  /// Rank 0 gives a save up once a member has missed three heartbeats.
  static constexpr std::chrono::milliseconds kPatience{750};

  AbandonedSaves() = default;
  AbandonedSaves(const AbandonedSaves&) = delete;
  AbandonedSaves& operator=(const AbandonedSaves&) = delete;
  /// A launcher ends rank 0 soon after a member has exited with a failure, so this waits for it.
  ~AbandonedSaves() {
    for (const Abandoned& one : saves_) {
      finish(*one.save);
      one.save->wait_for_commit(kPatience, std::chrono::minutes(1));
    }
  }

  void add(std::shared_ptr<PendingSave> save) {
    save->set_patience(kPatience);
    const RunFolder* run = save->run();
    saves_.push_back({run != nullptr ? run->weak_from_this().lock() : nullptr, std::move(save)});
  }

  /// Waits for this member's share of each save.
  void finish_all() {
    for (const Abandoned& one : std::exchange(saves_, {})) finish(*one.save);
  }

 private:
  struct Abandoned {
    // The save's thread uses the folder's record, which must therefore outlive its world.
    std::shared_ptr<const RunFolder> run;
    std::shared_ptr<PendingSave> save;
  };

  static void finish(PendingSave& save) {
    try {
      if (const auto error = save.finish_alone([] { return kPatience; }))
        std::rethrow_exception(error);
    } catch (const Error& error) {
      std::fprintf(stderr, "rankwise: a save was given up after its world had ended: %s\n",
                   error.what());
    }
  }

  std::vector<Abandoned> saves_;
};

}  // namespace rankwise::train
