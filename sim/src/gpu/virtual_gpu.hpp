// The simulated GPU of one rank, which is the Driver behind the devices "virtual" and "meta".
//
// It treats the three sides of a piece of work apart. Its values are computed at once, in the order
// of the host's program. Its time is queued in the Timeline. Its accesses go to the RaceDetector,
// which proves that the streams' order gives the same values as the host's.
//
// Any thread of the rank may use the GPU. One mutex serialises them, and the rank's calls hold it
// too, so that only one thread at a time parks in the scheduler. No body runs under that mutex.

#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gpu/gpu_memory.hpp"
#include "gpu/gpu_mutex.hpp"
#include "gpu/race_detector.hpp"
#include "gpu/running_bodies.hpp"
#include "gpu/timeline.hpp"
#include "gpu/virtual_graph.hpp"
#include "rankwise/config.hpp"
#include "rankwise/detail/kernel_cost.hpp"

namespace rankwise::sim {

/// What the GPUs of one job share. Its address identifies that job.
struct GpuOptions {
  /// Whether the program sees the GPUs. If not, they only carry the times of host events.
  bool visible;
  bool has_values;
  Cluster::Gpu hardware;
  Time timeout;
  KernelModel kernels;
  double overlap_slowdown;  ///< As in GpuTuning. It is 0 where no call can overlap a kernel.
};

GpuOptions gpu_options_of(const Config& config);

/// A request of the rank, from its submission to its first wait.
struct QueuedRequest {
  std::shared_ptr<RequestTiming> timing = std::make_shared<RequestTiming>();
  RequestOrder order;
};

class VirtualGpu final : public detail::Driver, public std::enable_shared_from_this<VirtualGpu> {
 public:
  /// `index` is the id of the member that owns the GPU, which starts detached.
  VirtualGpu(int index, std::shared_ptr<const GpuOptions> options);

  // Defined in virtual_gpu.cpp.

  bool has_values() const override { return options_->has_values; }
  Tensor allocate(const Tensor& like, const Device& device, bool zeroed,
                  const CallSite& site) override;
  MemoryUse memory_use(const Device& /*device*/) override { return memory_->table().use(); }
  void on_named(const Tensor& view) override { memory_->table().name(view); }
  void on_wrapped(const Tensor& tensor, const std::shared_ptr<void>& owner) override {
    memory_->borrow(tensor, owner);
  }
  void require_values(const Tensor& tensor, const CallSite& site) override {
    bodies_.use_values(tensor, site);
  }
  void copy(const Tensor& to, const Tensor& from, const CallSite& site) override;
  void clear(const Tensor& tensor, const CallSite& site) override;
  void on_native_stream() override { bodies_.expect_cuda_kernels(); }
  Stream create_stream(const Device& device, const CallSite& site) override;
  Event create_event(const Device& device) override;
  void launch(const Stream& stream, const Kernel& kernel, const std::function<void()>& body,
              detail::BodyKind kind, const CallSite& site) override;
  void record(const Stream& stream, const Event& event, const CallSite& site) override;
  void wait(const Stream& stream, const Event& event, const CallSite& site) override;
  void synchronize(const Stream& stream, const CallSite& site) override;
  void synchronize(const Event& event, const CallSite& site) override;
  bool done(const Event& event, const CallSite& site) override;

  // Defined in virtual_graph.cpp.

  bool capturing(const Stream& stream) override;
  void begin_capture(const Stream& stream) override;
  std::shared_ptr<void> end_capture(const Stream& stream) override;
  void launch_graph(const Stream& stream, void* graph, const CallSite& site) override;
  void keep_with_graph(const Stream& stream, const std::shared_ptr<void>& object) override;
  void capture_function(const Stream& stream, const std::string& what,
                        const std::function<void(const Stream&)>& function) override;

  // Defined in framework_gpu.cpp, and described in its header.

  void await_call_data(const CallSite& site);
  void access_on_host(const Kernel& kernel, const CallSite& site);
  void forget_accesses(const Region& region);
  bool has_fired(const Event& event);
  Time time_of(const Event& event);
  void move_call_data(bool moves) { moves_call_data_ = moves; }
  bool moves_call_data() const { return moves_call_data_; }

  Device device() { return {Device::Kind::Virtual, index_, shared_from_this()}; }
  /// Returns whether the tensor's address lies in one of this GPU's allocations.
  bool holds(const Tensor& tensor) const { return tensor.numel() > 0 && memory_->holds(tensor); }
  bool visible() const { return options_->visible; }
  /// Throws a UsageError if the calling thread is in a kernel's body.
  void require_outside_body(std::string_view what, const CallSite& site) const {
    bodies_.require_outside(what, site);
  }
  /// Takes the mutex, and catches up with the tensors that have been freed.
  GpuLock lock();
  /// Tells the race check and the trace of allocations and releases. The caller holds the lock.
  void note_memory_changes();

  // The rest of the public functions need that lock, and are defined in virtual_gpu_calls.cpp.

  /// Orders a request after the current stream, before it is submitted. Throws a RaceError.
  QueuedRequest queue(const Request& request);
  /// Notes a request that is about to be submitted. `timing` is what the scheduler gets with it.
  void will_submit(std::shared_ptr<RequestTiming> timing, const RequestOrder& order) {
    races_.will_submit(std::move(timing), order);
  }
  /// Notes that the rank's later calls and bodies must wait until the request's data has moved,
  /// which needs its partners. `original` has the tensors that must live until then.
  void expect_data(const QueuedRequest& queued, const Request& original, Time timeout,
                   const CallSite& wait_site);
  /// Holds the thread until all such data has moved, without moving the clock. Returns false if the
  /// world has failed before such data moved, now or earlier. `next` says what the rank is about to
  /// do, for the error of a deadlock.
  template <class Describe>
  bool await_data(const Describe& next) {
    if (!expected_.empty()) hold_for_data(next);
    return !lost_data_;
  }
  /// Counts as a stream's wait for the request, and returns an event that fires at its end.
  Event end_event(QueuedRequest queued, const CallSite& site);
  /// Notes that the host has waited for the request.
  void host_waited(const QueuedRequest& queued);
  /// Blocks the host until all queued work has ended, or the world has failed.
  void finish();
  /// Makes the GPU that of a rank, until detach(). Its memory and its streams stay as they are.
  void attach(SimulatedRank& host, int rank);
  /// Ends the GPU's use of its rank. It still computes and finds races, but has no clock.
  void detach();

  void trace(std::function<void()> on_events) { on_events_ = std::move(on_events); }
  std::vector<detail::GpuEvent> take_events() { return std::exchange(events_, {}); }
  void begin_span(detail::SpanName span) { spans_.push_back(std::move(span)); }
  void end_span(const detail::SpanName& span) { std::erase(spans_, span); }

 private:
  struct StreamState {
    detail::StreamName name;
    StreamOrder order;
    Timeline::Queue queue = std::make_shared<StreamQueue>();
    std::weak_ptr<VirtualGraph> graph;  // Of the last capture that it has been a part of.
    std::size_t branch = 0;
    std::shared_ptr<VirtualGraph> begun;  // It is set while the stream's own capture lasts.
    std::uint64_t launches = 0;
    // The ends of the latest batches of launches, the oldest first.
    std::vector<std::shared_ptr<Moment>> batch_ends;
  };
  struct EventState {
    VectorClock clock;
    std::shared_ptr<Moment> moment;   // It is null if no time has been recorded.
    std::optional<Recording> source;  // As in a StreamWait.
    // These are set instead if a capture has recorded the event.
    std::weak_ptr<VirtualGraph> graph;
    std::optional<VirtualGraph::Mark> mark;
    Time recorded_at{};  // By the host's clock. The work of an idle stream has ended before that.
  };
  struct ExpectedData {
    std::shared_ptr<RequestTiming> timing;
    Time timeout;
    CallSite wait_site;
    std::vector<Tensor> kept;
  };

  /// Returns whether the calling thread works for another rank of this GPU's running world.
  bool is_foreign_thread() const;
  /// Locks the GPU for the program's `what` at `site`. Throws a UsageError on a foreign thread.
  GpuLock enter(std::string_view what, const CallSite& site);
  StreamState& state_of(const Stream& stream);
  static EventState& state_of(const Event& event);
  EventState recording_of(StreamState& stream, const CallSite& site);
  /// Implements launch(). The kernels of a graph take no room in the stream's launch queue.
  void queue_kernel(const Stream& stream, const Kernel& kernel, const std::function<void()>& body,
                    detail::BodyKind kind, const CallSite& site, bool in_graph);
  /// Counts a launch on the stream, and first blocks the host if its launch queue is full.
  void enter_launch_queue(StreamState& stream, const CallSite& site);
  /// Blocks the host until the recorded work has ended, and releases the lock.
  void block(const EventState& recording, GpuLock held, const CallSite& site);
  /// Moves the host's clock to the moment, and orders nothing.
  void await(const Moment& moment);
  /// Throws the world's error, unless another exception is unwinding the stack. A member of an
  /// elastic job also goes on in the update of a commit(), and in a handler of that error.
  void throw_failure() const;
  void trace_wait(Time start, const CallSite& site);
  /// Releases the lock, and tells the rank of the events if there are at least `enough`.
  void report_events(GpuLock held, std::size_t enough);

  /// Returns the graph into which the stream is being captured, or null.
  static std::shared_ptr<VirtualGraph> capture_of(const StreamState& stream);
  void capture_kernel(const StreamState& stream, const Kernel& kernel,
                      const std::function<void()>& body, detail::BodyKind kind,
                      const CallSite& site);
  /// Returns false, and does nothing, if neither the stream nor the event belongs to a capture.
  bool capture_wait(StreamState& stream, const EventState& event, const CallSite& site);

  /// Without `next`, a deadlock is reported as one at the wait itself.
  void hold_for_data(const std::function<std::string()>& next);
  /// Blocks the host until at most `most` of the requests that only streams have waited for are
  /// unfinished.
  void limit_lead(std::size_t most);

  int index_;
  std::shared_ptr<const GpuOptions> options_;
  std::shared_ptr<GpuMemory> memory_;
  RunningBodies bodies_;
  std::atomic<bool> detached_ = true;

  GpuMutex mutex_;
  SimulatedRank* host_ = nullptr;  // While it is null, the timeline is empty.
  std::vector<detail::GpuEvent> events_;
  std::optional<Timeline> timeline_;
  RaceDetector races_;
  StreamState default_stream_;
  StreamOrder host_accesses_;
  int streams_made_ = 0;
  std::vector<ExpectedData> expected_;
  bool moves_call_data_ = false;
  bool lost_data_ = false;
  std::deque<std::shared_ptr<RequestTiming>> running_;  // Oldest first.
  std::function<void()> on_events_;                     // It is empty unless the GPU is traced.
  std::int64_t traced_bytes_ = 0;
  std::vector<detail::SpanName> spans_;
};

}  // namespace rankwise::sim
