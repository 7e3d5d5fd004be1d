// The collective steps of saving checkpoints, in the background or not. Only Checkpoints uses it,
// on the rank's thread.
#pragma once

#include <memory>
#include <optional>

#include "checkpoint/folder/elastic_run.hpp"
#include "checkpoint/save/pending_save.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/train/checkpoints.hpp"

namespace rankwise::train {

class RankSaves;

/// Holds what a Checkpoints object keeps between saves: the folder's lock, the pending save and the
/// memory for its copy. The collective functions are those of Checkpoints.
class Checkpoints::Saver {
 public:
  /// What to save. If `may_go_back` is true, the step may be below that of the latest checkpoint.
  struct Arguments {
    std::int64_t step;
    const State& state;
    bool may_go_back;
  };

  Saver(ProcessGroup group, fs::path folder, CheckpointOptions options)
      : group_(std::move(group)), folder_(std::move(folder)), options_(options) {}
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  /// Finishes the pending save, and leaves its error with the rank. During an exception, it leaves
  /// the save itself there.
  ~Saver();

  fs::path save(const detail::HelperCall& call, const Arguments& arguments);
  void start_save(const detail::HelperCall& call, const Arguments& arguments);
  /// Every save and every load begins with a call of this function.
  std::optional<fs::path> wait(const detail::HelperCall& call);
  /// Collective: under run_elastic(), lets later generations know what a load has found.
  void share_load(const detail::HelperCall& call);

  /// Returns the run's record of a folder, once no save of another object can change that record.
  /// Only the group's rank 0 calls it.
  RunFolder& idle_run_folder(const fs::path& folder);

 private:
  RankSaves& rank_saves();
  /// Collective: checks the arguments, and returns the pieces that this member must write.
  std::vector<OwnedPiece> collect(const detail::HelperCall& call, const Arguments& arguments,
                                  bool copies);
  /// Replaces the elements of each piece with a copy in `copy_`.
  void copy_to_host(std::vector<OwnedPiece>& pieces, const CallSite& site);
  /// Collective: prepares the folder, and returns this member's share of the save.
  std::shared_ptr<PendingSave> begin(const detail::HelperCall& call, const Arguments& arguments,
                                     bool in_background);
  /// Collective: finishes a save, and returns the checkpoint's folder.
  fs::path complete(const detail::HelperCall& call, PendingSave& save);
  void start_thread(const std::shared_ptr<PendingSave>& save);

  ProcessGroup group_;
  fs::path folder_;
  CheckpointOptions options_;
  std::shared_ptr<FolderLock> lock_;  // The group's rank 0 holds it from the first save on.
  Tensor copy_;
  std::shared_ptr<RankSaves> rank_saves_;
  std::shared_ptr<PendingSave> pending_;
  std::optional<ElasticRun> elastic_run_;
};

}  // namespace rankwise::train
