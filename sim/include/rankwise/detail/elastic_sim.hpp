// The simulator's side of run_elastic(). Only run_elastic(), explore() and the tests use it.

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "rankwise/config.hpp"
#include "rankwise/detail/group/elastic_member.hpp"

namespace rankwise::sim {

/// Throws a ConfigError if the config has Config::Sim::play, which an elastic job cannot use.
void require_all_played(const Config& job);

/// Returns one client for each founder in rank order, and then one for the newcomer of each fault
/// of the kind Restart. `job` must come from resolve(), with `elastic` set.
///
/// Each client needs a thread of its own, because the job goes on only once every client is
/// blocked, has had its final decision, or is destroyed. If the protocol breaks one of its
/// guarantees, or if on_crash throws between two worlds, all clients throw that error from then on.
std::vector<std::unique_ptr<detail::MembershipClient>> make_members(const Config& job);

/// One injected crash of an elastic job.
struct CrashRecord {
  /// How far a member has got, as Fault::at_call and Fault::at_message count.
  struct Progress {
    std::int64_t calls = 0;
    std::int64_t messages = 0;
  };

  int id;
  /// That of all members at the crash, by id. It includes the newcomers that have yet to join.
  std::vector<Progress> progress;
  /// If the crash has ended a world, how many calls of commit() the member had entered in it.
  std::int64_t commits = 0;
};

/// Within Config::Sim::on_crash of an elastic job, returns the list of that job's crashes, which is
/// complete once the job has ended. Anywhere else, it returns null.
std::shared_ptr<const std::vector<CrashRecord>> crashes_of_this_job();

}  // namespace rankwise::sim
