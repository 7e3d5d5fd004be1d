// Finds the fastest layouts that fit. Only cli/plan uses it.

#pragma once

#include <functional>
#include <vector>

#include "plan/memory.hpp"
#include "plan/step.hpp"

namespace rankwise::plan {

struct Prediction {
  Layout layout;
  StepTime time;
  Memory memory;
  bool fits = false;
  /// The model's FLOPs as a fraction of what the GPUs could do at their peak in that time.
  double mfu = 0;
};

struct SearchResult {
  /// The fastest layouts that fit, in that order. If none fits, the fastest of the smallest.
  std::vector<Prediction> best;
  std::size_t possible = 0;
  std::size_t fitting = 0;
  /// The least Memory::needed() of any possible layout.
  double least_needed = 0;
};

/// Returns up to `count` layouts. It tells `progress` which fraction of its work is done. If no
/// layout is possible, it throws a UsageError that says why.
SearchResult search(const Training& training, const Constraints& constraints, std::size_t count,
                    const std::function<void(double)>& progress = {});

}  // namespace rankwise::plan
