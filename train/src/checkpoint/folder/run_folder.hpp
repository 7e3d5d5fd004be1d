// What one run knows about a folder of checkpoints, and so what it may do there. All Checkpoints
// objects of a world share this record, which lives on the group's rank 0. A run is one world, or
// all generations of an elastic job.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/folder/checkpoint_folder.hpp"
#include "checkpoint/folder/folder_lock.hpp"
#include "checkpoint/format/manifest.hpp"
#include "rankwise/process_group.hpp"

namespace rankwise::train {

/// A run may save only if it knows the folder's latest checkpoint: it has saved that one, or saw it
/// when it resumed. It prunes only its own checkpoints, which are those that it saved, the one that
/// it loaded last, and those that led up to that one.
class RunFolder : public std::enable_shared_from_this<RunFolder> {
 public:
  /// Returns the record of the group's world for `folder`, however the path is spelled.
  static RunFolder& of(const ProcessGroup& group, const fs::path& folder);

  explicit RunFolder(fs::path folder) : folder_(std::move(folder)) {}
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  /// Releases the lock, so that a Checkpoints object that outlives its world blocks no other run.
  ~RunFolder();

  const fs::path& path() const { return folder_; }

  /// Makes this the record of one generation of an elastic job. If an earlier one `has_begun` the
  /// run, `knowledge` is from after the run's last load. Only the first call has an effect.
  void join_run(RunGeneration run, bool has_begun, std::string_view knowledge);
  /// Returns what this record knows of the folder's checkpoints, as a message for join_run().
  std::string knowledge() const;

  /// Notes that the run has loaded the checkpoint `name`. `present` is what the folder held when
  /// the load began, and `foreign` is the list in the checkpoint's manifest.
  void note_load(const std::vector<CommittedCheckpoint>& present, const std::string& name,
                 const std::vector<std::string>& foreign);

  /// Returns the folder's lock, which the run holds while any copy of the pointer lives. Throws a
  /// CheckpointError that names `caller` if the run may not save. Unless `may_go_back` is true, the
  /// step must not be below that of the latest checkpoint.
  std::shared_ptr<FolderLock> lock_for_save(std::int64_t step, bool may_go_back,
                                            const std::string& caller);
  /// Throws a CheckpointError if another run has taken the lock since lock_for_save().
  void require_lock(const std::string& caller) const;
  /// Adds the manifest to a temporary folder in the lock's private folder, and commits it. Returns
  /// the name of the new checkpoint.
  std::string commit(const fs::path& temp_folder, Manifest manifest);
  /// Removes all but the last `keep` of the run's own checkpoints, or none if `keep` is 0. One that
  /// was loaded since the last save is kept in preference to all but the newest. One whose step was
  /// saved again goes first.
  void prune(std::size_t keep, const FolderLock& lock);

 private:
  struct Known {
    std::string checksum;  // Tells it from another run's checkpoint of the same name.
    bool own = false;
    bool saved = false;  // Whether this run saved it.
  };

  bool knows(const CommittedCheckpoint& checkpoint) const;
  bool owns(const CommittedCheckpoint& checkpoint) const;
  /// Returns the folder's checkpoints, and notes those that earlier generations have saved.
  std::vector<CommittedCheckpoint> list_with_earlier_saves();
  void require_next(std::int64_t step, bool may_go_back, const std::string& caller);

  fs::path folder_;
  RunGeneration run_;
  bool continues_run_ = false;  // Whether an earlier generation has used the folder.
  std::map<std::string, Known> known_;
  std::string just_loaded_;
  std::weak_ptr<FolderLock> lock_;
};

}  // namespace rankwise::train
