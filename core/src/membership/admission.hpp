// Declares Admission, the part of the membership protocol that compares the config of a process
// that asks to take part, and lists the newcomers that wait. Only membership.cpp uses it.

#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rankwise/config.hpp"
#include "rankwise/detail/membership/messages.hpp"

namespace rankwise::detail {

class Admission {
 public:
  using Time = std::chrono::nanoseconds;

  /// A newcomer that has not asked for `patience` no longer counts as waiting.
  Admission(const Config& config, Time patience);

  /// Returns what a founder, or else a newcomer, must have in common with the job.
  std::string settings(bool of_founder) const;
  /// Returns the end of the process that has sent `hello`, if its config does not fit that of the
  /// member `own_id`.
  std::optional<Decision> find_refusal(const MembershipMessage& hello, bool from_founder,
                                       int own_id) const;

  void add(const std::string& address, Time now);
  void remove(const std::string& address) { newcomers_.erase(address); }
  /// Returns the addresses of the newcomers that wait.
  std::vector<std::string> waiting(Time now) const;

 private:
  std::string settings_;
  int founders_;
  Time patience_;
  std::map<std::string, Time> newcomers_;  // When each last asked, by its address.
};

}  // namespace rankwise::detail
