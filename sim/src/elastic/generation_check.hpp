// Checks what the membership protocol guarantees: a job has one sequence of generations, and one
// world at a time. Only MembershipNetwork uses it. A breach is a fault of Rankwise, and not of the
// program, so it throws a std::logic_error.

#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "network/virtual_time.hpp"
#include "rankwise/detail/membership/messages.hpp"

namespace rankwise::sim {

[[noreturn]] inline void throw_protocol_error(std::string_view what) {
  throw std::logic_error(fmt::format("internal error in the membership protocol: {}", what));
}

class GenerationCheck {
 public:
  /// Notes that a member has learned of the generation.
  void add(const detail::View& view, Time now) {
    if (view.number < std::ssize(views_)) {
      if (view == views_.at(view.number)) return;
      throw_protocol_error(fmt::format("two generations have the number {}", view.number));
    }
    if (view.number > std::ssize(views_))
      throw_protocol_error(fmt::format("generation {} has no predecessor", view.number));
    if (now < world_end_) {
      throw_protocol_error(
          fmt::format("generation {} has begun while the world of {} runs", view.number, world_));
    }
    views_.push_back(view);
  }

  /// Returns the latest generation, or null if there is none or its world has started.
  const detail::View* unstarted() const {
    return views_.empty() || views_.back().number == world_ ? nullptr : &views_.back();
  }
  /// Only the latest generation can start a world.
  void start_world() {
    world_ = views_.back().number;
    world_end_ = kNever;
  }
  void end_world(Time time) { world_end_ = time; }
  const detail::View& latest() const { return views_.back(); }
  bool is_in_world(int id) const {
    const std::vector<detail::Peer>& members = latest().members;
    return world_end_ == kNever &&
           std::ranges::find(members, id, &detail::Peer::id) != members.end();
  }
  bool has_had_world() const { return world_ >= 0; }

 private:
  std::vector<detail::View> views_;  // By number.
  int world_ = -1;                   // The number of the latest world.
  Time world_end_{};
};

}  // namespace rankwise::sim
