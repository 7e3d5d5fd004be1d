// The lock that lets one run at a time change a folder of checkpoints. Only the group's rank 0
// takes it. It rests on rename() alone, so it works where flock() does not, and between the
// simulated runs of one process.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "checkpoint/format/files.hpp"
#include "rankwise/detail/util/stoppable_thread.hpp"

namespace rankwise::train {

/// Names one generation of an elastic job. The id is empty for any other run.
struct RunGeneration {
  std::string id;
  int number = 0;
};

/// The lock is the folder ".rankwise-lock", with one subfolder that is private to the holder. A
/// holder that has died or is stopped loses the lock to the next run, which removes that subfolder.
///
/// The holder commits and prunes by renames out of and into its private folder. Those renames fail
/// once it has lost the lock, so a stopped run can do no harm, at whichever instruction it wakes.
class FolderLock {
 public:
  /// Creates `folder` if it is missing, takes its lock, and removes what killed saves have left.
  /// Throws a CheckpointError that names `caller` if a live run holds the lock. It takes 5 s to
  /// find out that a holder on another host has died. An earlier generation of `run` loses the
  /// lock at once, even if its holder is alive.
  FolderLock(const fs::path& folder, const std::string& caller, const RunGeneration& run = {});
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() { release(); }

  const fs::path& private_folder() const { return private_folder_; }
  /// Returns the file that has the heartbeat of the holder with this private folder.
  static fs::path heartbeat_file(const fs::path& private_folder);
  /// Returns false once the lock was released, or lost to another run.
  bool held() const;
  /// In a child of fork() it does nothing, because the lock is the parent's.
  void release() noexcept;

 private:
  void take(const fs::path& folder);

  fs::path private_folder_;
  pid_t process_;
  std::unique_ptr<detail::StoppableThread> heartbeat_;
};

}  // namespace rankwise::train
