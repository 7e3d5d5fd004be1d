// This header declares Survey, which holds the ranks' answers to one query by the coordinator and
// diagnoses a hang from them. Only the Coordinator uses it. It does no I/O, and its work is linear
// in the size of the world.

#pragma once

#include <exception>
#include <set>
#include <string>
#include <vector>

#include "control/stalled_links.hpp"
#include "control/status.hpp"

namespace rankwise::tcp {

/// The statuses received so far, and the errors that follow from them.
class Survey {
 public:
  explicit Survey(int size) : size_(size), decoder_(size) {}

  /// Adds the encoded Status of `rank`. Throws if it is malformed.
  void add(int rank, const nlohmann::json& answer);
  /// Returns true once every rank has answered.
  bool complete() const { return std::ssize(snapshots_) == size_; }
  /// Returns the ranks that have not answered.
  std::vector<int> silent_ranks() const;
  /// Returns true if every rank has answered that its program has finished.
  bool all_finished() const;

  std::optional<DeadlockError> deadlock() const;
  std::optional<detail::CollectiveMismatch> mismatch() const;
  /// If `cause` is a DeadlockError that blames ranks whose processes are exiting, returns a
  /// PeerError that says so. Otherwise returns `cause`.
  std::exception_ptr blame_exits(const std::exception_ptr& cause) const;
  /// Returns the error for `rank`, which has given up on `call`. It blames the ranks that hold the
  /// call up.
  TimeoutError timeout(int rank, const std::string& call) const;
  /// Returns the error for a world that cannot end. It blames the `silent` ranks, which do not
  /// answer surveys. If there are none, all ranks have finished but their last frames do not
  /// arrive, and it blames the stalled links.
  TimeoutError shutdown_timeout(const std::vector<int>& silent) const;

 private:
  /// Returns the participants that hold up a call although all of them have made it. They do not
  /// answer, their GPUs are behind, or their links are stalled.
  detail::SharedRanks blockers(const std::set<int>& participants) const;

  int size_;
  StatusDecoder decoder_;
  detail::RankSnapshots snapshots_;
  StalledLinks links_;
  std::set<int> gpus_behind_;
};

}  // namespace rankwise::tcp
