// One call from Python, as the calls on the host and those on a GPU both hand it to the library.

#pragma once

#include <span>

#include "rankwise/operation.hpp"
#include "rankwise/process_group.hpp"

namespace rankwise::python {

/// One call from Python. A call on one tensor has it in `in`.
struct Arguments {
  CallKind kind;
  Tensor in;
  Tensor out;
  ReduceOp op;
  int peer;
  /// Empty in an even call. Only an alltoall has the second, for what it receives.
  Rows rows;
  Rows recv_rows;
  CallSite site;
};

void call(const ProcessGroup& group, const Arguments& arguments);
/// Starts the calls as one batch.
CommHandle start(const ProcessGroup& group, std::span<const Arguments> calls);

}  // namespace rankwise::python
