// Finds a collective of the model that would wait forever for an idle member. A GradientSync makes
// one IdleCheck for each step.
//
// Where the members of a collective have different numbers of micro-batches, it may wait for one
// that is idle. That is not certain, since a model may make up for the missing calls. So the member
// with the fewest micro-batches tells the others of each collective that it makes, and when it
// becomes idle. Where the micro-batches are shared evenly, nothing is sent.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "model_calls/member_set.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/operation.hpp"
#include "step/micro_batch_assignment.hpp"

namespace rankwise::train {

/// A group on which the model makes collectives during a step.
struct ModelGroup {
  /// The world ranks, in rising order, that are members of both this group and the step's.
  std::vector<int> shared;
  /// One of them that has the fewest micro-batches, and their number.
  int least_busy = 0;
  int fewest_micro_batches = 0;
  /// Those that have more.
  std::vector<int> busier;
  /// On `least_busy`, whether it has told them that it is idle.
  bool reported_idle = false;
};

class IdleCheck {
 public:
  /// `members` are those of the step's group, and must outlive this object.
  IdleCheck(detail::HelperCall step, const AssignmentOptions& options, const MemberSet& members);

  const ModelGroup& group_of(const Operation& collective);
  /// Call it before each of the model's collectives. Throws a UsageError if that needs a member
  /// which has run out of micro-batches.
  void before_collective(const Operation& collective, int round);
  /// Call it before each pass in which this member is idle.
  void report_idle();
  /// Call it after the last pass.
  void finish();

 private:
  int own_rank() const { return step_.group.global_rank(step_.group.rank()); }
  bool is_busier(const ModelGroup& group) const;
  ProcessGroup reports_of(const ModelGroup& group) const;
  /// On the group's least busy member, tells the busier ones whether it makes the next collective.
  void send_report(const ModelGroup& group, bool idle);
  bool receive_report(const ModelGroup& group) const;
  [[noreturn]] void refuse(const Operation& collective, const ModelGroup& group, int round) const;

  detail::HelperCall step_;
  AssignmentOptions options_;
  const MemberSet* members_;
  std::map<std::uint64_t, ModelGroup> groups_;  // By the group's id.
  std::vector<CommHandle> reports_;
};

}  // namespace rankwise::train
