#pragma once

// CUDA's streams and events, without CUDA's headers. Both can be made for the host too, where work
// is done as it is asked for, so that one program runs with and without a GPU.

#include <memory>

#include "rankwise/tensor.hpp"

struct CUstream_st;  // A cudaStream_t points to one.
struct CUevent_st;   // And a cudaEvent_t.

namespace rankwise {

/// The GPUs that this process can use: 0 without a driver, or in a build without CUDA.
int cuda_device_count();

class Event;

/// A queue of work on one device. Copies name the same stream.
class Stream {
 public:
  /// The host's.
  Stream() = default;
  /// A new one, which does not synchronise with the default stream.
  static Stream create(Device device);
  /// Borrows one of that GPU. Null is its default stream.
  static Stream wrap(CUstream_st* stream, Device device);
  /// That of this thread's innermost StreamScope for the device, else the device's default stream.
  static Stream current(Device device);

  /// Its cudaStream_t. Null for the host's, and for a default stream.
  CUstream_st* native() const { return native_.get(); }
  Device device() const { return device_; }

  /// Later work waits for what the event has recorded by now.
  void wait(const Event& event) const;
  /// Blocks until the work so far is done.
  void synchronize() const;

 private:
  std::shared_ptr<CUstream_st> native_;
  Device device_;
};

/// A point in a stream's work. Copies name the same event.
class Event {
 public:
  /// The host's, which is always done.
  Event() = default;
  /// A new one for that device, with nothing recorded.
  static Event create(Device device);
  /// Borrows one of that GPU.
  static Event wrap(CUevent_st* event, Device device);

  /// Its cudaEvent_t. Null for the host's.
  CUevent_st* native() const { return native_.get(); }
  Device device() const { return device_; }

  /// From now on it stands for the work so far of this stream, which is on the event's device.
  void record(const Stream& stream) const;
  /// Whether that work has ended. True too if nothing was recorded.
  bool done() const;
  /// Blocks until done().
  void synchronize() const;

 private:
  std::shared_ptr<CUevent_st> native_;
  Device device_;
};

/// While it lives, `stream` is this thread's current one on its device. Copies, folds and optimizer
/// steps are queued on it, and calls on CUDA tensors start after its work.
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
