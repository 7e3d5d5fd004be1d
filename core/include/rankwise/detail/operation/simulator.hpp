// The further functions of a simulated rank, which has a virtual GPU. The simulator implements
// them, and only Rank calls them, on one thread at a time.

#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "rankwise/primitive.hpp"

namespace rankwise::detail {

class TrainingChecks;

/// Identifies a stream of a virtual GPU in errors and traces.
struct StreamName {
  int number = 0;  ///< The default stream has 0, and the others count up as they are created.
  CallSite site;   ///< The line that created it.
};

/// The name of a Span. Its address tells that Span from all others.
using SpanName = std::shared_ptr<const std::string>;

/// Something that a virtual GPU did, for the trace. Calls are traced through their CallTimes.
struct GpuEvent {
  enum class Kind {
    Kernel,       ///< A kernel or a copy ran. Those of one stream come in the order of their times.
    Synchronize,  ///< The host was blocked until a stream, an event or the whole GPU was done.
    Memory,       ///< The GPU's tensors take `bytes` from the time `from` on.
  };

  Kind kind = Kind::Kernel;
  std::chrono::nanoseconds from{};
  std::chrono::nanoseconds to{};
  std::string name;  ///< A kernel's.
  CallSite site;
  StreamName stream;  ///< A kernel's.
  /// For a kernel, the bytes that it reads and writes.
  std::int64_t bytes = 0;
  /// For a kernel, the spans that lived when it was launched, the oldest first.
  std::vector<SpanName> spans;
};

/// While it lives, the calling thread is in a callback of the config, such as on_event. The other
/// ranks may have to wait for that callback, so a virtual GPU refuses the thread.
class CallbackScope {
 public:
  explicit CallbackScope(const char* name) : outer_(std::exchange(innermost, name)) {}
  CallbackScope(const CallbackScope&) = delete;
  CallbackScope& operator=(const CallbackScope&) = delete;
  ~CallbackScope() { innermost = outer_; }

  /// Returns the name of the thread's callback, or null.
  static const char* current() { return innermost; }

 private:
  static inline thread_local const char* innermost = nullptr;
  const char* outer_;
};

class Simulator {
 public:
  virtual ~Simulator() = default;

  /// Returns the rank's virtual GPU. If the config asks for none, the program never sees it, and it
  /// only carries the times of host events.
  virtual Device gpu() const = 0;
  /// Returns the checks that all ranks of the world share.
  virtual std::shared_ptr<TrainingChecks> training_checks() const = 0;
  /// Returns whether a fault of the kind Preempt has begun on this rank.
  virtual bool preempted() const = 0;

  /// Counts as the wait for a request, at the line `site`, but does not move the rank's clock. The
  /// request is finished on return, and the result is an event of gpu() that fires at its end. Its
  /// CallTimes may be filled in later. If only the host can wait for the request, this does nothing
  /// and returns nothing.
  virtual std::optional<Event> end_event(const Request& request, std::chrono::nanoseconds timeout,
                                         const CallSite& site) = 0;
  /// Implements launch_now() of gpu_calls.hpp.
  virtual void launch_now(const Request& request, std::chrono::nanoseconds timeout) = 0;
  /// Moves the rank's clock to the end of all that its GPU has queued. It throws nothing.
  virtual void finish_gpu() = 0;

  /// Starts to collect events. The GPU calls `on_events` when it has some, on a thread of the
  /// program and with no lock held. It may also leave some to be fetched unasked.
  virtual void trace_gpu(std::function<void()> on_events) = 0;
  virtual std::vector<GpuEvent> take_gpu_events() = 0;
  /// The events of the kernels that are launched between these two list the span.
  virtual void begin_span(SpanName span) = 0;
  virtual void end_span(const SpanName& span) = 0;
};

}  // namespace rankwise::detail
