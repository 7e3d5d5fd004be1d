// Records the memory of the calls that a simulated rank has started and not yet waited for. The
// Rank writes the record. A mutex guards it, because any of the rank's threads may run an optimizer
// or a checkpoint, and so check a tensor against it.

#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "rankwise/detail/operation/access.hpp"
#include "rankwise/primitive.hpp"

namespace rankwise::detail {

class MemoryInFlight {
 public:
  MemoryInFlight();
  MemoryInFlight(const MemoryInFlight&) = delete;
  MemoryInFlight& operator=(const MemoryInFlight&) = delete;
  ~MemoryInFlight();

  /// Returns the record that local_access.hpp uses on the calling thread. If it is empty,
  /// it uses all records of the process.
  static std::weak_ptr<const MemoryInFlight>& of_this_thread();

  /// The request must not conflict with those in the record, and must live until it is removed.
  void add(const Request& request);
  /// Does nothing if the request is not in the record.
  void remove(const Request& request);

  /// Returns the error for the first of the new `calls` that conflicts with a call in flight.
  std::optional<RaceError> find_conflict(std::span<const Operation> calls) const;
  /// Throws a RaceError if the rank's own read or write conflicts with a call in flight.
  void check_local(const Access& access, std::string_view what, const CallSite& site) const;

 private:
  mutable std::mutex mutex_;
  AccessIndex index_;
  std::map<const Request*, std::vector<AccessIndex::Entry>> entries_;
};

}  // namespace rankwise::detail
