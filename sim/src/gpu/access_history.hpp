// Remembers, for each range of a GPU's bytes, the accesses that later ones can still race with. It
// has no lock, and only the GPU's RaceDetector uses it.

#pragma once

#include <map>
#include <memory>
#include <vector>

#include "gpu/access.hpp"

namespace rankwise::sim {

/// An access is forgotten once a later one supersedes it. Such an access covers its bytes,
/// happens after it, and conflicts with all that it conflicts with. So the history grows with the
/// number of streams and of distinct ranges, and not with the number of accesses.
class AccessHistory {
 public:
  /// Returns an earlier access that conflicts with `access` and does not happen before `clock`, or
  /// null.
  const Access* find_race(const Access& access, const VectorClock& clock) const;
  /// Adds an access that has no race. `clock` covers all that happens before it.
  void add(Access access, const VectorClock& clock);

  /// Forgets all accesses to memory that has been freed.
  void forget(Address begin, Address end);
  /// Forgets the accesses that happen before `host`, and so before all later work. It does that
  /// only when the history has doubled since the last time. If the history is still very large, it
  /// also forgets those that are far older than the latest of the GPU's `tasks`.
  void trim(const VectorClock& host, std::uint64_t tasks);

 private:
  struct Segment {
    Address end;
    std::vector<std::shared_ptr<const Access>> accesses;
  };
  /// The key is a segment's first address. Segments do not overlap.
  using Segments = std::map<Address, Segment>;

  /// The key is the first address of an access.
  using Strided = std::multimap<Address, Access>;

  void add_contiguous(Access access, const VectorClock& clock);
  /// Makes `address` a boundary, and returns the first segment from there on.
  Segments::iterator split(Address address);
  /// Joins equal neighbours among the segments that cover [begin, end) without a gap.
  void merge(Address begin, Address end);

  template <class Predicate>
  void forget_if(Predicate forgets);
  std::size_t size() const;

  static constexpr std::size_t kSmallHistory = 256;
  static constexpr std::size_t kLargeHistory = 16'384;
  /// This is many times the number of launches that CUDA lets a host queue ahead on one stream.
  static constexpr std::uint64_t kRecentTasks = 8'192;

  Segments segments_;  // The contiguous accesses.
  // The strided accesses, grouped by an upper bound on their length. A search must begin that far
  // below its address, so the groups keep a long access from slowing the search among short ones.
  std::map<Address, Strided> strided_;
  std::size_t trim_at_ = kSmallHistory;
};

}  // namespace rankwise::sim
