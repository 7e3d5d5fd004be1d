#pragma once

#include <span>
#include <vector>

#include "rankwise/operation.hpp"

namespace rankwise::detail {

/// Memory that a call uses.
struct Access {
  Tensor tensor;
  const Operation* call;
  bool writes;
};

/// Whether the call writes its `out` on this member.
bool writes(const Operation& call);

/// Leaves out the tensors that have no memory.
std::vector<Access> accesses_of(std::span<const Operation> calls);

/// Two calls share memory, and at least one of them writes it.
bool conflict(const Access& a, const Access& b);

}  // namespace rankwise::detail
