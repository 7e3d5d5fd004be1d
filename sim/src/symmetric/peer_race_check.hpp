// Finds the races between ranks on symmetric memory that lies on virtual GPUs. Each GPU's own
// RaceDetector finds those within a rank.
//
// A running rank only appends to a log of its own, under the lock of its GPU. The scheduler reads
// the logs and does all else, while the ranks are parked.

#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <variant>
#include <vector>

#include "gpu/access_history.hpp"
#include "matching/per_rank.hpp"
#include "symmetric/shared_window.hpp"

namespace rankwise::sim {

/// A happens-before check with one vector clock for each rank's GPU.
///
/// A call tells its partners of the work that it follows, and of all that this work knows of other
/// GPUs. A partner's host learns that at its wait for the call. If a stream waits instead, only the
/// work behind that wait learns it. Two ranks' accesses race unless one of them knows of the other.
///
/// In doubt it takes two accesses to be in order. So it does not compare puts and gets with each
/// other, and it stops once kernels may signal through a pad.
class PeerRaceCheck {
 public:
  explicit PeerRaceCheck(const detail::PlayedRanks& played)
      : world_size_(played.world_size()), ranks_(played) {}

  // A running rank calls these three. `clock` covers the rank's work up to that access or request.

  /// Ignores an access to any other memory.
  void log_access(int rank, const Access& access, const VectorClock& clock);
  /// `timing` is null for a request that blocks the host and follows no stream.
  void log_submit(int rank, std::shared_ptr<RequestTiming> timing, VectorClock clock);
  /// `call` is empty if the host has waited. Otherwise the wait reaches the work that follows it.
  void log_wait(int rank, std::shared_ptr<RequestTiming> timing, std::optional<Stamp> call);

  // The scheduler calls the rest.

  /// Reads the rank's log, up to a wait for a call that is not matched yet. Throws a RaceError.
  void rank_ran(int rank);
  void match_ended(const Match& match);
  void signal_received(const Operation& wait);
  /// Frees the windows that all members have dropped. If the last member freed them, the memory
  /// that the others see in use would depend on the timing of their threads.
  void free_dropped_windows();
  void stop() { *stopped_ = true; }

 private:
  /// One member's copy of a window.
  struct Copy {
    int owner;
    Address end;
    /// The key is the rank that made the accesses, and whether they are one-sided.
    std::map<std::pair<int, bool>, AccessHistory> histories;
  };

  struct LoggedAccess {
    std::shared_ptr<Copy> copy;
    Access access;
    VectorClock clock;
  };
  struct LoggedSubmit {
    std::shared_ptr<RequestTiming> timing;
    VectorClock clock;
  };
  struct LoggedWait {
    std::shared_ptr<RequestTiming> timing;
    std::optional<Stamp> call;
  };

  struct RankOrder {
    std::vector<std::variant<LoggedAccess, LoggedSubmit, LoggedWait>> log;
    WorldClock known_to_host;
    /// The calls that only streams have waited for, oldest first. Each has the other GPUs' work
    /// that precedes whatever follows that call.
    std::vector<std::pair<Stamp, WorldClock>> known_to_streams;
    /// What the rank's latest request without a timing tells its partners.
    WorldClock sent;
  };
  /// What the signals of one window that have not been waited for tell their receivers. The key is
  /// the sender's and the receiver's rank in the group, the slot, and the signal's number.
  using Signals = std::map<std::tuple<int, int, int, std::uint64_t>, WorldClock>;

  /// Each returns false if the entry must stay in the log.
  bool read(int rank, const LoggedAccess& entry);
  bool read(int rank, const LoggedSubmit& entry);
  bool read(int rank, const LoggedWait& entry);
  /// Returns all that happens before the rank's work with that clock.
  WorldClock known_at(int rank, const VectorClock& clock) const;
  const WorldClock& sent_by(const PostedCall& call) const;
  void watch(const Match& allocation);
  bool active() const { return has_watched_ && !*stopped_; }

  int world_size_;
  PerRank<RankOrder> ranks_;
  /// It stays set, because a log may still hold accesses to a window that has been freed.
  bool has_watched_ = false;
  std::shared_ptr<std::atomic<bool>> stopped_ = std::make_shared<std::atomic<bool>>(false);
  std::vector<std::shared_ptr<SharedWindow>> windows_;
  std::map<Address, std::shared_ptr<Copy>> copies_;  // By their first address.
  std::map<std::weak_ptr<SharedWindow>, Signals, std::owner_less<>> signals_;
};

}  // namespace rankwise::sim
