// Intervals of time and their unions, for `rankwise report`. Times are in seconds.

#pragma once

#include <algorithm>
#include <utility>
#include <vector>

namespace rankwise::cli {

struct Interval {
  double begin;
  double end;

  double length() const { return end - begin; }
};

/// A union of time intervals, which can tell how much of any range it covers.
class IntervalSet {
 public:
  explicit IntervalSet(std::vector<Interval> intervals) {
    std::ranges::sort(intervals, {}, &Interval::begin);
    for (const Interval& next : intervals) {
      if (intervals_.empty() || next.begin > intervals_.back().end) {
        intervals_.push_back(next);
      } else {
        intervals_.back().end = std::max(intervals_.back().end, next.end);
      }
    }
    for (const Interval& part : intervals_)
      length_before_.push_back(length_before_.back() + part.length());
  }

  const std::vector<Interval>& intervals() const { return intervals_; }
  double length() const { return length_before_.back(); }
  double within(Interval range) const {
    return std::max(until(range.end) - until(range.begin), 0.0);
  }

  /// Returns the parts of `range` that the set does not cover, in order.
  std::vector<Interval> gaps(Interval range) const {
    std::vector<Interval> gaps;
    for (const Interval& part : intervals_) {
      const Interval gap{range.begin, std::min(part.begin, range.end)};
      if (gap.length() > 0) gaps.push_back(gap);
      range.begin = std::max(range.begin, part.end);
    }
    if (range.length() > 0) gaps.push_back(range);
    return gaps;
  }

 private:
  double until(double time) const {
    const auto after = std::ranges::upper_bound(intervals_, time, {}, &Interval::begin);
    if (after == intervals_.begin()) return 0;
    return length_before_[after - intervals_.begin()] - std::max(std::prev(after)->end - time, 0.0);
  }

  std::vector<Interval> intervals_;
  std::vector<double> length_before_{0};  // The total length of the intervals before each.
};

template <class Items, class Part>
IntervalSet union_of(const Items& items, Part part) {
  std::vector<Interval> intervals(items.size());
  std::ranges::transform(items, intervals.begin(), part);
  return IntervalSet(std::move(intervals));
}

}  // namespace rankwise::cli
