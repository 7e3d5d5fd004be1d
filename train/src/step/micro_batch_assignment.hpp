// Decides which member computes which micro-batches of a step. GradientSync uses it. It is pure
// arithmetic, so the members agree without any communication.
#pragma once

#include <vector>

namespace rankwise::train {

/// The sizes and options that decide the assignment. A context is a run of consecutive members that
/// get the same micro-batches.
struct AssignmentOptions {
  int members = 1;        ///< The size of the group.
  int micro_batches = 0;  ///< The number in a step. 0 means one for each context.
  bool tree_order = false;
  /// The number of members in a context.
  int context_size = 1;
  /// The number of consecutive members that shard one replica. They sum their gradients among
  /// themselves before the sum over all replicas.
  int shard_size = 1;
  /// Whether those members sum among themselves after each round. Otherwise each first sums all its
  /// own micro-batches.
  bool reduces_each_round = false;
  /// Whether the group is in an elastic job, where a loss may leave a size that does not divide.
  bool elastic = false;

  int contexts() const { return members / context_size; }
  int total_micro_batches() const { return micro_batches == 0 ? contexts() : micro_batches; }
};

/// The micro-batches of one member.
struct MicroBatchAssignment {
  /// The number of rounds in a step, which is the same on all members.
  int rounds = 1;
  /// The member's micro-batch in each round. The member is idle in any later rounds.
  std::vector<int> micro_batches;
};

/// Returns the micro-batches of `member`. With `tree_order`, every partial sum that results is a
/// subtree of the fold() over all micro-batches. Throws a UsageError for sizes that are out of
/// range or do not divide each other.
MicroBatchAssignment assign_micro_batches(const AssignmentOptions& options, int member);

}  // namespace rankwise::train
