// Decides from two ranks' histories whether their replicas have drifted apart, and names the cause.
// It is a pure function. docs/drift.md states the rule for users.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "drift/history.hpp"

namespace rankwise::train {

/// The name of this check in Config::Sim::ignore.
constexpr std::string_view kDriftCheck = "drift";

struct DriftFinding {
  std::string text;
  /// The lines of the steps that the text shows.
  std::vector<std::string> lines;
};

/// The histories must have the same id and the same current interval, and `a` the lower rank.
/// Returns nothing if the replicas agree, or if a correct program could explain the difference.
std::optional<DriftFinding> find_drift(const ReplicaHistory& a, const ReplicaHistory& b);

}  // namespace rankwise::train
