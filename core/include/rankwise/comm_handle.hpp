#pragma once

#include <cstdint>
#include <memory>

#include "rankwise/stream.hpp"

namespace rankwise {

namespace detail {
class Rank;
struct Pending;
}  // namespace detail

/// A call in flight, whose tensors it keeps alive. A default one is finished.
///
/// Destroying a handle that was not waited for waits; an error is then left to the next call. While
/// an exception unwinds, it ends the world instead.
class CommHandle {
 public:
  CommHandle() = default;
  CommHandle(CommHandle&& other) noexcept = default;
  CommHandle& operator=(CommHandle&& other) noexcept;
  ~CommHandle();

  /// Unique within this rank, from 1. A default handle has 0.
  std::uint64_t id() const;
  /// Blocks until the call has finished. Throws its error, each time.
  void wait();
  /// True once the call has finished, which then counts as the wait.
  bool test();

  /// Counts as the wait, for the work queued on `stream` from now on. The host blocks until the
  /// call's partners have made it; and unless it is on NCCL, on CUDA tensors, until it has
  /// finished. Its tensors then live as long as it runs, also without the handle. If it fails
  /// later, the stream goes on with undefined outputs, and wait() and the next call throw.
  void wait(const Stream& stream);
  /// The same, for whatever waits for `event`, which is recorded on return.
  void record(const Event& event);

 private:
  friend class detail::Rank;
  CommHandle(std::shared_ptr<detail::Rank> rank, std::shared_ptr<detail::Pending> pending);

  std::shared_ptr<detail::Rank> rank_;
  std::shared_ptr<detail::Pending> pending_;
  int exceptions_at_start_ = 0;
};

}  // namespace rankwise
