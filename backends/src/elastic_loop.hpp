// Takes one member of an elastic job through its generations, on any backend. Only run_elastic()
// uses it, once on each member's thread.

#pragma once

#include <exception>

#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/run.hpp"

namespace rankwise::detail {

/// How the job has ended for one member.
struct MemberResult {
  Decision::Kind kind = Decision::Kind::Finished;
  /// What run_elastic() would throw in the member's own process. It is null for Finished.
  std::exception_ptr error;
  /// Whether `error` is what the member's function threw.
  bool is_own = false;
  /// The number of the member's last generation, or -1, and its id.
  int generation = -1;
  int id = kNewcomer;
  /// Whether the caller is a child that the member's function has forked. It has no thread but this
  /// one, so it must not destroy the client.
  bool forked = false;
  /// The Preempted with which the job has ended, if it has.
  std::exception_ptr preempted;
};

/// Throws a ConfigError if the job would start with a size that Config::Elastic does not allow.
void require_size_within_limits(const Config& job);

MemberResult run_member(MembershipClient& client, const ElasticMain& rank_main);

}  // namespace rankwise::detail
