// Declares what a member of an elastic job keeps from one generation to the next. run_elastic()
// owns it, and the member's Rank of each generation points to it. Only the member's thread uses it.

#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "rankwise/detail/group/attachments.hpp"
#include "rankwise/detail/membership/messages.hpp"
#include "rankwise/process_group.hpp"

namespace rankwise::detail {

class Rank;

/// A backend's side of one member, or of one newcomer.
class MembershipClient {
 public:
  virtual ~MembershipClient() = default;

  /// Hands in the report, and blocks until it is answered. The member's rank is closed by then.
  virtual Decision decide(const Report& report) = 0;
  /// Returns this member's rank in the world of the latest decision, which was Next. It throws a
  /// MembershipChange if a member is lost before that world has started.
  virtual std::shared_ptr<Rank> connect() = 0;
  /// Returns whether newcomers wait that have room. Only rank 0 asks, with the time of its clock.
  virtual bool has_newcomers(std::chrono::nanoseconds now) = 0;
};

class ElasticMember {
 public:
  explicit ElasticMember(MembershipClient& client) : client_(client) {}

  MembershipClient& client() { return client_; }
  /// Begins the generation of `view`.
  void enter(View view);
  const View& view() const { return view_; }

  /// Counts a call of commit() whose inputs are complete on this member, and returns its number.
  std::int64_t enter_commit() { return ++commits_; }
  /// Reports that the generation's world has ended with `cause`, which is null if it ended well,
  /// and returns the decision. A second call in the same generation returns the same. `preemption`
  /// is the message of the Preempted with which the member has left it, if it has.
  const Decision& leave(const std::exception_ptr& cause, std::string preemption = {});

  /// Whether the update of a commit() is running. It must take effect even if the world has failed.
  std::atomic<bool> updating = false;
  /// Whether the member has joined a job that had already started.
  bool is_newcomer = false;
  /// What the layers above core keep for the member's life.
  Attachments attachments;

 private:
  MembershipClient& client_;
  View view_;
  std::int64_t commits_ = 0;
  std::optional<Decision> decision_;
};

/// Returns the member whose rank owns the group, or null outside run_elastic().
ElasticMember* elastic_member_of(const ProcessGroup& group);

}  // namespace rankwise::detail
