// One member's share of one save: it writes the member's file, and on the group's rank 0 it also
// commits the checkpoint. Only Saver uses it. It makes no communication call, so it can run on a
// thread of its own. The members report to rank 0 through files in the checkpoint's folder.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/folder/run_folder.hpp"
#include "checkpoint/format/writer.hpp"
#include "rankwise/detail/util/stoppable_thread.hpp"

namespace rankwise::train {

/// Each member that has pieces, except rank 0, creates an empty report file before it writes, and
/// keeps a heartbeat on it. It fills that file with its partial manifest when it has finished, and
/// removes it if it fails. A removal needs no space, so rank 0 also learns of a full disk.
///
/// After start(), the work runs on a thread. Otherwise finish_file() and finish_commit() do it.
/// Only the rank's thread may call the functions.
class PendingSave {
 public:
  /// What every member knows.
  struct Job {
    int member = 0;
    int global_rank = 0;
    std::int64_t step = 0;
    fs::path temp_folder;
    std::vector<OwnedPiece> pieces;
    std::string caller;  ///< The function and the line that began the save.
    CallSite site;
  };
  /// What only rank 0 knows.
  struct Commit {
    RunFolder* run = nullptr;
    std::shared_ptr<FolderLock> lock;
    int keep = 0;
    std::vector<int> reporters;  ///< The members for which reports() is true.
  };
  /// Returns how long to wait for a member whose heartbeat has stopped.
  using Patience = std::function<std::chrono::nanoseconds()>;

  /// Creates the member's report file, or throws a CheckpointError.
  explicit PendingSave(Job job);
  PendingSave(const PendingSave&) = delete;
  PendingSave& operator=(const PendingSave&) = delete;
  ~PendingSave();

  /// Returns whether this member reports to rank 0.
  bool reports() const { return job_.member != 0 && !job_.pieces.empty(); }
  /// Rank 0 must call this before any of the functions below.
  void set_commit(Commit commit) { commit_ = std::move(commit); }
  /// Returns the record that the commit changes, or null on the other members.
  const RunFolder* run() const { return commit_.run; }

  /// Starts the thread. The pieces must be copies on the host.
  void start();
  /// Sets how long the thread waits for a member whose heartbeat has stopped.
  void set_patience(std::chrono::nanoseconds patience) { patience_ = patience; }

  /// Returns once the member's file is on disk, or throws a CheckpointError. After start(), rank 0
  /// leaves both to finish_commit().
  void finish_file();
  /// Rank 0 calls this once all members have returned from finish_file(). It returns the name of
  /// the checkpoint, or throws a CheckpointError. If a member has thrown there, it only cleans up,
  /// and throws only if the cause is a lost lock.
  std::string finish_commit(bool member_failed);

  /// After start(), waits for the thread without the help of other members. It returns the error
  /// that this member must report, or null. In a child of fork() it does nothing.
  std::exception_ptr finish_alone(const Patience& patience);
  /// On a member other than rank 0, waits until rank 0 has committed the save, has given it up, or
  /// has had no heartbeat for `patience`. It waits for `longest` at most.
  void wait_for_commit(std::chrono::nanoseconds patience, std::chrono::nanoseconds longest) const;

 private:
  using Sleep = detail::StoppableThread::Sleep;
  /// Why the save has failed.
  enum class Cause { ThisMember, OtherMember, LostLock };

  void run_in_background(const Sleep& sleep);
  void write();
  void commit(const Sleep& sleep);
  /// Waits for a member's report, and adds it to the manifest. Returns false if it has given up.
  bool merge_report(int member, const Sleep& sleep);
  /// Keeps the error, unless an earlier one explains it.
  void note_error(const std::exception& error, Cause cause = Cause::ThisMember);

  Job job_;
  Commit commit_;
  bool in_background_ = false;
  pid_t process_;
  std::atomic<std::chrono::nanoseconds> patience_ = std::chrono::nanoseconds::max();

  // The thread owns these four until it has been joined.
  Manifest manifest_;
  std::string name_;
  std::exception_ptr error_;
  Cause cause_ = Cause::ThisMember;

  std::promise<void> done_;
  std::future<void> when_done_ = done_.get_future();
  std::unique_ptr<detail::StoppableThread> thread_;
};

}  // namespace rankwise::train
