// Implements AccessHistory. Strided accesses are listed apart from the segments, which each would
// otherwise cut into many. Their runs are looked at only where they would otherwise race.

#include "gpu/access_history.hpp"

#include <algorithm>

namespace rankwise::sim {
namespace {

/// Returns whether `later` supersedes `earlier` in the bytes that both touch.
bool supersedes(const Access& later, const Access& earlier, const VectorClock& clock) {
  return (later.writes || !earlier.writes) &&
         (later.task == earlier.task || earlier.task->happens_before(clock));
}

bool includes(const Region& outer, const Region& inner) {
  return outer.contiguous() ? outer.begin <= inner.begin && inner.end <= outer.end : outer == inner;
}

/// Returns one less than a power of 16, so that there are few different bounds.
Address extent_bound(const Region& region) {
  Address bound = 0xf;
  while (bound < region.end - region.begin) bound = bound << 4 | 0xf;
  return bound;
}

}  // namespace

const Access* AccessHistory::find_race(const Access& access, const VectorClock& clock) const {
  const Region& region = access.region;
  // The latest access is named, because a wait for it may also cover the others.
  const Access* latest = nullptr;
  const auto consider = [&](const Access& earlier, const Region& bytes) {
    if ((access.writes || earlier.writes) && !earlier.task->happens_before(clock) &&
        (latest == nullptr || earlier.task->sequence > latest->task->sequence) &&
        intersect(region, bytes))
      latest = &earlier;
  };
  auto segment = segments_.upper_bound(region.begin);
  if (segment != segments_.begin()) --segment;
  for (; segment != segments_.end() && segment->first < region.end; ++segment) {
    for (const auto& earlier : segment->second.accesses)
      consider(*earlier, {segment->first, segment->second.end});
  }
  for (const auto& [extent, strided] : strided_) {
    for (auto other = strided.lower_bound(region.begin - std::min(region.begin, extent));
         other != strided.end() && other->first < region.end; ++other)
      consider(other->second, other->second.region);
  }
  return latest;
}

void AccessHistory::add(Access access, const VectorClock& clock) {
  const Region& region = access.region;
  const Address last = region.contiguous() ? region.end - 1 : region.begin;
  for (auto& [extent, strided] : strided_) {
    for (auto other = strided.lower_bound(region.begin);
         other != strided.end() && other->first <= last;) {
      const bool replaced =
          includes(region, other->second.region) && supersedes(access, other->second, clock);
      other = replaced ? strided.erase(other) : std::next(other);
    }
  }
  if (region.contiguous()) return add_contiguous(std::move(access), clock);
  const Address begin = region.begin;
  Strided& strided = strided_[extent_bound(region)];
  strided.emplace(begin, std::move(access));
}

void AccessHistory::add_contiguous(Access access, const VectorClock& clock) {
  const auto added = std::make_shared<const Access>(std::move(access));
  const Address end = added->region.end;
  split(end);
  auto segment = split(added->region.begin);
  for (Address at = added->region.begin; at < end; at = (segment++)->second.end) {
    if (segment == segments_.end() || segment->first > at) {
      const Address gap_end = segment == segments_.end() ? end : std::min(end, segment->first);
      segment = segments_.emplace_hint(segment, at, Segment{gap_end});
    }
    std::erase_if(segment->second.accesses,
                  [&](const auto& earlier) { return supersedes(*added, *earlier, clock); });
    segment->second.accesses.push_back(added);
  }
  merge(added->region.begin, end);
}

void AccessHistory::forget(Address begin, Address end) {
  const auto last = split(end);
  segments_.erase(split(begin), last);
  for (auto& [extent, strided] : strided_)
    strided.erase(strided.lower_bound(begin), strided.lower_bound(end));
}

std::size_t AccessHistory::size() const {
  std::size_t count = segments_.size();
  for (const auto& [extent, strided] : strided_) count += strided.size();
  return count;
}

template <class Predicate>
void AccessHistory::forget_if(Predicate forgets) {
  for (auto& [extent, strided] : strided_)
    std::erase_if(strided, [&](const auto& entry) { return forgets(*entry.second.task); });
  for (auto& [begin, segment] : segments_)
    std::erase_if(segment.accesses, [&](const auto& access) { return forgets(*access->task); });
  std::erase_if(segments_, [](const auto& entry) { return entry.second.accesses.empty(); });
}

void AccessHistory::trim(const VectorClock& host, std::uint64_t tasks) {
  if (size() < trim_at_) return;
  forget_if([&](const Task& task) { return task.happens_before(host); });
  if (size() >= kLargeHistory) {
    forget_if([&](const Task& task) {
      return task.sequence + kRecentTasks < tasks && (!task.is_call() || task.waited);
    });
  }
  trim_at_ = std::max(kSmallHistory, 2 * size());
}

AccessHistory::Segments::iterator AccessHistory::split(Address address) {
  const auto next = segments_.lower_bound(address);
  if (next == segments_.begin() || std::prev(next)->second.end <= address) return next;
  Segment& before = std::prev(next)->second;
  const auto rest = segments_.emplace_hint(next, address, before);
  before.end = address;
  return rest;
}

void AccessHistory::merge(Address begin, Address end) {
  auto segment = segments_.find(begin);
  for (auto next = std::next(segment); next != segments_.end() && next->first < end;) {
    if (segment->second.accesses == next->second.accesses) {
      segment->second.end = next->second.end;
      next = segments_.erase(next);
    } else {
      segment = next++;
    }
  }
}

}  // namespace rankwise::sim
