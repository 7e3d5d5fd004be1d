// Implements the this_rank functions and ProcessIdentity. A thread reports the identity of its
// innermost Scope, or else that of the process.

#include "rankwise/this_rank.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <mutex>
#include <utility>
#include <vector>

#include "group/member.hpp"
#include "group/memory_in_flight.hpp"
#include "rankwise/detail/group/process_identity.hpp"
#include "rankwise/detail/never_destroyed.hpp"

namespace rankwise {
namespace {

using detail::Identity;
using detail::ProcessIdentity;

thread_local const Identity* thread_identity = nullptr;
thread_local std::weak_ptr<detail::Rank> thread_rank;
thread_local bool starts_worlds = false;

struct ProcessIdentities {
  std::mutex mutex;
  std::vector<const ProcessIdentity*> latest_first;
};

ProcessIdentities& process_identities() { return detail::never_destroyed<ProcessIdentities>(); }

Identity current_identity() {
  return thread_identity != nullptr ? *thread_identity : ProcessIdentity::current();
}

}  // namespace

ProcessIdentity::ProcessIdentity(std::optional<Identity> identity) : identity_(identity) {
  auto& [mutex, all] = process_identities();
  const std::scoped_lock lock(mutex);
  all.insert(all.begin(), this);
}

ProcessIdentity::~ProcessIdentity() {
  auto& [mutex, all] = process_identities();
  const std::scoped_lock lock(mutex);
  std::erase(all, this);
}

void ProcessIdentity::set_rank(std::weak_ptr<detail::Rank> rank) {
  const std::scoped_lock lock(process_identities().mutex);
  rank_ = std::move(rank);
}

const ProcessIdentity* ProcessIdentity::find(bool& ambiguous) {
  const ProcessIdentity* latest = nullptr;
  bool several = false;
  for (const ProcessIdentity* entry : process_identities().latest_first) {
    if (entry->identity_ && entry->creator_ == std::this_thread::get_id()) return entry;
    if (latest == nullptr && entry->identity_) latest = entry;
    several = several || !entry->identity_ || entry->identity_ != latest->identity_;
  }
  ambiguous = several && may_work_for_a_rank();
  return latest;
}

std::weak_ptr<detail::Rank> detail::rank_of_this_thread() {
  if (thread_identity != nullptr) return thread_rank;
  const std::scoped_lock lock(process_identities().mutex);
  bool ambiguous = false;
  const ProcessIdentity* entry = ProcessIdentity::find(ambiguous);
  return entry == nullptr || ambiguous ? std::weak_ptr<Rank>() : entry->rank_;
}

Identity ProcessIdentity::current() {
  const std::scoped_lock lock(process_identities().mutex);
  bool ambiguous = false;
  const ProcessIdentity* entry = find(ambiguous);
  if (ambiguous) {
    throw UsageError(
        "this_rank cannot tell which rank this thread works for, because several ranks run in this "
        "process\nhint: create a this_rank::Scope from the rank's group at the start of the "
        "thread's work");
  }
  return entry != nullptr ? *entry->identity_ : Identity();
}

void ProcessIdentity::mark_world_starter() { starts_worlds = true; }

bool ProcessIdentity::may_work_for_a_rank() {
  return !starts_worlds && syscall(SYS_gettid) != getpid();  // glibc 2.28 has no gettid().
}

int this_rank::rank() { return current_identity().rank; }
int this_rank::size() { return current_identity().size; }
int this_rank::local_rank() { return current_identity().local_rank; }
bool this_rank::is_root() { return rank() == 0; }

this_rank::Scope::Scope(const ProcessGroup& group)
    : identity_(detail::Rank::of(group).identity()),
      outer_(std::exchange(thread_identity, &identity_)),
      outer_memory_(std::exchange(detail::MemoryInFlight::of_this_thread(),
                                  detail::Rank::of(group).memory_in_flight())),
      outer_rank_(std::exchange(thread_rank, detail::member_of(group)->rank())) {}

this_rank::Scope::~Scope() {
  thread_identity = outer_;
  thread_rank = std::move(outer_rank_);
  detail::MemoryInFlight::of_this_thread() = std::move(outer_memory_);
}

}  // namespace rankwise
