// Records each rank's open calls, so that a hang can be explained on a backend where no rank sees
// the others' calls. When a call has waited long, the coordinator or the DeadlockDetector collects
// a snapshot from every rank and combines them. The rank's thread writes its recorder, and any
// thread may take a snapshot.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <memory_resource>
#include <optional>
#include <string>

#include "rankwise/detail/diagnosis/snapshots.hpp"
#include "rankwise/detail/util/spin_lock.hpp"

namespace rankwise::detail {

/// One rank's open calls, and how many calls it has made. Its memory does not grow with the
/// number of groups that the rank has dropped.
class FlightRecorder {
 public:
  /// Records a submitted request, which must live until close() is called for it.
  void open(const Request& request);
  /// These two record a request in two steps, for a backend that starts a rank's collectives one
  /// after the other. Until the second, its collectives are open but do not count as made.
  void open_queued(const Request& request);
  void dequeue(const Request& request);
  /// Records a request that keeps all the rank's later calls from being made, although the program
  /// has gone on. Until unstall(), it counts as the awaited one.
  void stall(const Request& request);
  void unstall(const Request& request);
  /// Records the request that the rank now waits for. Null means that the rank runs again, although
  /// the request stays open.
  void await(const Request* request);
  /// Forgets a request whose wait has returned. If it was a split, records the new group.
  void close(const Request& request);
  /// Records that the rank makes no more calls.
  void finish();

  /// Returns the current state. Its size is bounded, however many calls are open.
  RankSnapshot snapshot() const;

 private:
  struct GroupRecord {
    std::weak_ptr<const Group> group;
    /// The position of the group's latest request in the order of submission.
    std::uint64_t last_use = 0;
    /// The number of the latest collective, and that of the latest transfer in each series.
    std::uint64_t collectives = 0;
    std::map<Series, std::uint64_t> transfers;
  };

  /// The caller holds the mutex.
  void add(const Request& request, bool counts_collectives);
  void open_non_blocking(const Request& request);
  /// Returns the record of a group that is being used, and makes one if there is none.
  GroupRecord& record_of(const std::shared_ptr<const Group>& group);
  /// Forgets all dropped groups but those that were used last.
  void forget_dropped_groups();

  mutable SpinLock mutex_;  // Guards all that follows.
  std::pmr::unsynchronized_pool_resource nodes_;
  /// The open non-blocking requests, each with its position in the order of submission.
  std::pmr::map<const Request*, std::uint64_t> open_{&nodes_};
  std::uint64_t opened_ = 0;
  /// The open blocking request. It is always the latest, and is kept apart to save a map insertion.
  const Request* blocking_ = nullptr;
  const Request* awaited_ = nullptr;
  const Request* stalled_ = nullptr;
  std::map<std::uint64_t, GroupRecord> groups_;  // By id.
  /// The number of groups that the last forget_dropped_groups() has kept.
  std::size_t groups_kept_ = 0;
  std::optional<GroupIdRange> forgotten_;
  /// The envelope of the latest call, or an empty string before the first.
  std::string last_call_;
  bool finished_ = false;
  bool exited_ = false;
};

/// Returns `rank`, wrapped so that every call that reaches it is written to `recorder`.
std::unique_ptr<CommunicationPrimitive> with_flight_recorder(
    std::unique_ptr<CommunicationPrimitive> rank, std::shared_ptr<FlightRecorder> recorder);

}  // namespace rankwise::detail
