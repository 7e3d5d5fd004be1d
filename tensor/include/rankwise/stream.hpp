// This header declares streams, events and the work that is queued on them. On a real GPU they wrap
// CUDA's, and need none of CUDA's headers. A virtual GPU simulates them. On the host, work is done
// at once and there is nothing to wait for. So the same program runs with and without a GPU. A
// missing GPU or a CUDA error throws a BackendError.

#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <variant>
#include <vector>

#include "rankwise/tensor.hpp"

struct CUstream_st;  // A cudaStream_t is a pointer to this type.
struct CUevent_st;   // A cudaEvent_t is a pointer to this type.

namespace rankwise {

/// Returns the number of GPUs that this process can use. It returns 0 if there is no CUDA driver,
/// or if Rankwise was built without CUDA.
int cuda_device_count();

class Event;

namespace detail {

/// `count` repetitions, each `bytes` after the one before.
struct Stride {
  std::int64_t count;
  std::int64_t bytes;
  bool operator==(const Stride&) const = default;
};

/// An access to some of a tensor's bytes. It begins with a run of `width` bytes at the tensor's
/// start, which each of the `strides` repeats. The tensor must reach to the end of the last run.
struct StridedAccess {
  Tensor tensor;
  std::int64_t width = 0;
  std::vector<Stride> strides;
  bool writes = false;
};

}  // namespace detail

/// What a piece of GPU work touches and costs. A virtual GPU finds races and predicts time from it.
struct Kernel {
  /// The product of an m × k matrix and a k × n matrix, whose rows are aligned to 16 bytes.
  struct Product {
    std::int64_t m, n, k;
  };
  /// A pass of fused attention, as in FlashAttention. `queries` and `keys` count one sequence's.
  struct Attention {
    std::int64_t sequences, heads, queries, keys, head_size;
    bool causal, backward;
  };
  /// A pass of a layer norm or an RMS norm.
  struct Normalization {};
  /// A softmax over rows as long as a vocabulary.
  struct Softmax {};

  // NOLINTBEGIN(readability-redundant-member-init): without these, -Wextra warns of each field that
  // a program leaves out.
  /// The name that errors and traces show.
  std::string name = {};
  std::vector<Tensor> reads = {};
  /// The kernel may read these too.
  std::vector<Tensor> writes = {};
  /// The number of floating-point operations. With the tensors' bytes, and the dtype of the first
  /// tensor, this gives the kernel's time.
  double flops = 0;
  /// If it is set, it is the kernel's time.
  std::optional<std::chrono::nanoseconds> time = std::nullopt;
  /// What the kernel computes, if it is one of these. That gives a closer time than `flops` does.
  std::variant<std::monostate, Product, Attention, Normalization, Softmax> computes = {};
  /// This field is no part of the interface.
  std::vector<detail::StridedAccess> strided = {};
  // NOLINTEND(readability-redundant-member-init)
};

/// A queue of work on one device. Copies of a Stream refer to the same queue.
class Stream {
  using Here = std::source_location;

 public:
  /// Makes the host's stream.
  Stream() = default;
  /// Creates a stream that does not synchronise with the default stream. It is destroyed with its
  /// last copy. For a device that is not a GPU, it returns the host's stream.
  static Stream create(const Device& device, const CallSite& site = Here::current());
  /// Wraps a cudaStream_t of the GPU `device`, without owning it. A null stream is the GPU's
  /// default stream, and is the only one that a virtual GPU takes. Throws a UsageError if `device`
  /// is not a GPU.
  static Stream wrap(CUstream_st* stream, const Device& device);
  /// Returns the calling thread's current stream on `device`. That is the stream of its innermost
  /// StreamScope for the device, or the device's default stream if there is no such scope.
  static Stream current(const Device& device);

  /// Returns the cudaStream_t. It is null for a default stream, and on any device but a real GPU.
  CUstream_st* native() const;
  /// Returns the device on which the stream's work runs.
  Device device() const { return device_; }

  /// Queues the work that `kernel` declares. `body` does that work, with this stream current:
  ///
  /// - On the host it runs now.
  /// - On a real GPU it runs now, and queues real kernels on native().
  /// - On a virtual GPU it runs now, and only its time is queued. It may use values() and data() of
  ///   the tensors that `kernel` lists, and must leave those in `reads` unchanged.
  /// - On a virtual GPU without values it does not run.
  ///
  /// Throws a UsageError if a tensor is on another kind of device than the stream, or if the body
  /// breaks those rules. A virtual GPU throws a RaceError, before the body runs, if nothing orders
  /// the kernel after an earlier access that conflicts with it.
  void launch(const Kernel& kernel, const std::function<void()>& body,
              const CallSite& site = Here::current()) const;

  /// Makes work that is queued on this stream later wait for the work that `event` has recorded by
  /// now. On the host's stream, it blocks until that work is done.
  void wait(const Event& event, const CallSite& site = Here::current()) const;
  /// Blocks until all the work that has been queued so far is done.
  void synchronize(const CallSite& site = Here::current()) const;

 private:
  friend class detail::Driver;

  std::shared_ptr<void> state_;  // The driver's. It is null for a default stream.
  Device device_;
};

/// A marker in the work of a stream. Copies of an Event refer to the same marker.
class Event {
  using Here = std::source_location;

 public:
  /// Makes a host event, which is always done.
  Event() = default;
  /// Creates an event that has recorded nothing yet. It is destroyed with its last copy. For a
  /// device that is not a GPU, it returns a host event. On the simulator, such an event carries the
  /// time at which a call ends from CommHandle::record() to whatever waits for it.
  static Event create(const Device& device);
  /// Wraps a cudaEvent_t of the real GPU `device`, without owning it. Throws a UsageError if
  /// `event` is null or `device` is not such a GPU.
  static Event wrap(CUevent_st* event, const Device& device);

  /// Returns the cudaEvent_t. It is null on any device but a real GPU.
  CUevent_st* native() const {
    return device_.kind == Device::Kind::Cuda ? static_cast<CUevent_st*>(state_.get()) : nullptr;
  }
  /// Returns the device whose streams the event can record.
  Device device() const { return device_; }

  /// Records the work that has been queued on `stream` so far, and replaces any earlier recording.
  /// Throws a UsageError if the stream is on another device.
  void record(const Stream& stream, const CallSite& site = Here::current()) const;
  /// Returns whether the recorded work has finished. It also returns true if nothing was recorded.
  bool done(const CallSite& site = Here::current()) const;
  /// Blocks until done() is true.
  void synchronize(const CallSite& site = Here::current()) const;

 private:
  friend class detail::Driver;

  std::shared_ptr<void> state_;  // The driver's.
  Device device_;
};

namespace detail {
/// Works as Stream::launch() does, for a body that owns all that it uses.
void launch_for_each(const Stream& stream, const Kernel& kernel, const std::function<void()>& body,
                     const CallSite& site);
}  // namespace detail

/// While a StreamScope lives, `stream` is the calling thread's current stream on its device. Tensor
/// copies, fold() and optimizer steps are queued on the current stream, and calls on a GPU's
/// tensors start after its work. Scopes can be nested. Destroy one on the thread that created it.
class StreamScope {
 public:
  explicit StreamScope(Stream stream);
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;
  ~StreamScope();

 private:
  friend class Stream;

  Stream stream_;
  const StreamScope* outer_;
};

}  // namespace rankwise
