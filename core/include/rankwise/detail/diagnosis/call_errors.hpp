// Builds the errors that describe mismatched, racing and failed calls, so that all backends use one
// wording. These are pure functions, which any thread may call. All ranks here are world ranks. The
// errors for deadlocks and timeouts are in hang_analysis.hpp.

#pragma once

#include <exception>
#include <span>
#include <string>
#include <vector>

#include "rankwise/detail/operation/signature.hpp"
#include "rankwise/errors.hpp"
#include "rankwise/primitive.hpp"

namespace rankwise::detail {

/// Returns a text such as "rank 3", "ranks 0-2, 5" or "ranks 0, 2, ..., 62". A long list is cut.
std::string format_ranks(std::vector<int> ranks);
/// Like format_ranks(), but for use in a sentence: two ranks read "ranks 0 and 1".
std::string name_ranks(std::vector<int> ranks);

/// Returns a text such as "allreduce #12 (sum) at train.cpp:88".
std::string describe(const Signature& call);
std::string describe(const Request& request);

/// Returns the error for matched calls whose signatures differ. It blames the ranks that differ
/// from the majority, or all ranks if there is no majority. For a pair in an uneven alltoall, pass
/// the sender's call first.
MismatchError mismatch_error(std::span<const Signature> calls);

/// Returns the error for a rank that wrote into the input or the `output` of `call` before the
/// wait.
RaceError overwrite_error(const Operation& call, bool output);
/// Returns the error for a rank that made a `later` call on the memory of `call` before the wait.
RaceError overlap_error(const Operation& call, const Operation& later);
/// Returns the error for a rank that reads or writes `tensor` itself, in the function `what`,
/// before the wait for `call`.
RaceError local_access_error(const Operation& call, const Tensor& tensor, bool written,
                             std::string_view what, const CallSite& site);
/// Returns the error for a get or a put that no signal or other call places before or after the
/// owner's write of the element `index` of its symmetric memory.
RaceError owner_write_error(const Signature& call, std::int64_t index);
/// Returns the error for two ranks that are threads of one process and pass the same memory.
RaceError sharing_error(const Operation& one, const Operation& other);

/// Returns the error for a call that failed on this rank in CUDA or NCCL, with their `reason`.
BackendError device_error(const Operation& call, std::string_view reason);

/// Returns the error for a captured request that is missing from its graph, as nothing waited for
/// it.
UsageError unwaited_capture_error(const Request& request);

/// Returns the message of `error`, which must hold a std::exception.
std::string text_of(const std::exception_ptr& error);

/// Returns whether `error` holds an E. A null `error` holds nothing.
template <class E>
bool holds(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const E&) {
    return true;
  } catch (...) {  // NOLINT(bugprone-empty-catch): it is of another type.
  }
  return false;
}

/// Returns whether `error` is a PeerError that blames this rank and no other. It must not be null.
bool is_failure_of(int rank, const std::exception_ptr& error);

}  // namespace rankwise::detail
