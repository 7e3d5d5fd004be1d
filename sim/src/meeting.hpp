#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "rankwise/config.hpp"
#include "rankwise/primitive.hpp"

namespace rankwise::sim {

/// An operation that a rank has issued.
struct Posted {
  std::shared_ptr<Request> request;
  const Operation* call = nullptr;

  int rank() const { return call->group->global_rank(call->group->rank); }
};

/// Calls that have found each other: a send and then its receive, or the collective of each member
/// of a group, in the group's order.
using Meeting = std::vector<Posted>;

/// Throws a MismatchError unless the calls agree.
void check_agreement(const Meeting& meeting);

/// How long the meeting takes on the cluster.
std::chrono::duration<double> cost(const Meeting& meeting, const Config::Cluster& cluster);

/// Writes every call's output.
void move_data(const Meeting& meeting);

}  // namespace rankwise::sim
