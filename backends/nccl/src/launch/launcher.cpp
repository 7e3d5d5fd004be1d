// This file implements Launcher. For each launch, it takes scratch memory, waits for the join of a
// new communicator, and queues the work behind the caller's event.

#include "launch/launcher.hpp"

#include <fmt/compile.h>
#include <fmt/format.h>

#include <algorithm>

#include "launch/launch_plan.hpp"
#include "launch/peer_copy.hpp"
#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/operation/signature.hpp"
#include "rankwise/detail/order_keys.hpp"
#include "rankwise/detail/release.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::nccl {
namespace {

/// While it lives, NVIDIA's profilers show a range such as "allreduce loss train.cpp:88".
class ProfilerRange {
 public:
  explicit ProfilerRange(const Operation& call) {
    fmt::memory_buffer text;
    const std::string_view name = call.tensor().name();
    fmt::format_to(fmt::appender(text), FMT_COMPILE("{}{}{} {}:{}"), detail::name_of(call.kind),
                   name.empty() ? "" : " ", name, detail::file_name(call.site), call.site.line());
    text.push_back('\0');
    detail::cuda().push_range(text.data());
  }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { detail::cuda().pop_range(); }
};

/// Gives the graph a captured launch's tensors. In the trace, its calls end here.
void leave_to_graph(const Launch& launch, const Stream& stream) {
  const auto tensors = std::make_shared<std::vector<Tensor>>();
  for (const Operation* call : launch.calls) {
    tensors->insert(tensors->end(), {call->in, call->out});
    const auto time = launch.began.time_since_epoch();
    if (call->times) *call->times = {time, time, "captured"};
  }
  detail::keep_with_graph(stream, tensors);
}

}  // namespace

void Launcher::bind(const Device& gpu) {
  const std::scoped_lock lock(mutex_);
  gpu_ = gpu;
  capture_stream_.stream = detail::high_priority_stream(gpu);
  for (Event* event : {&displaced_, &inputs_ready_, &copies_done_}) *event = Event::create(gpu);
  detail::load_fold_kernel(gpu);
  detail::load_order_key_kernels(gpu);
}

void Launcher::launch(std::span<const LaunchPtr> launches, LaunchBarrier* barrier) {
  const std::scoped_lock lock(mutex_);
  if (failed_ || stop_) return;
  std::ranges::remove_copy_if(launches, std::back_inserter(current_), &Launch::launched);
  try {
    if (!current_.empty()) perform(barrier);
  } catch (const Stopped&) {
    failed_ = true;
  } catch (const std::exception& error) {
    failed_ = true;
    tracker_.fail(current_.front()->first(), error.what());
  }
  current_.clear();
}

void Launcher::perform(LaunchBarrier* barrier) {
  Launch& first = *current_.front();
  const bool captured = first.submission->capture.has_value();
  for (const LaunchPtr& launch : current_) {
    if (launch->first().times) launch->began = Clock::now();
    if (!captured) tracker_.mark_begun(launch);
  }
  const ProfilerRange range(first.first());
  TrackedStream& tracked = stream_for(first);
  const Stream& stream = tracked.stream;
  const StreamScope scope(stream);
  // The stream must join a capture before scratch memory is taken for it.
  if (captured) {
    stream.wait(first.submission->ready);
    detail::cuda().retain(stream, graphs_);
  }
  LaunchPlan plan(current_, options_, /*copies=*/barrier != nullptr, scratch_);
  if (plan.uses_nccl()) prepare_communicator(first);

  // Only NCCL may allocate from here on, since an allocation can wait for a spinning kernel.
  std::optional<LaunchBarrier::Participant> participant;
  std::optional<detail::DriverLock> driver_lock;
  if (barrier != nullptr) {
    participant.emplace(*barrier, LaunchBarrier::Member{&first, inputs_ready_, copies_done_},
                        stop_);
    driver_lock.emplace(barrier);
  }
  if (!captured) {
    admit(tracked);
    stream.wait(first.submission->ready);
  }
  for (const LaunchPtr& launch : current_) {
    if (launch->started.native() != nullptr) launch->started.record(stream);
  }
  if (participant && plan.uses_peer_copies())
    queue_peer_copies(*participant, first, stream, options_);
  while (const std::optional<std::vector<Command>> group = plan.next_group()) {
    if (!group->empty()) first.communicator().launch(stream, *group);
    if (participant) participant->arrive_and_wait();
  }
  for (const LaunchPtr& launch : current_) {
    launch->done.record(stream);
    if (captured) leave_to_graph(*launch, stream);
  }
  // The rank may destroy the request once the last of these has returned.
  for (const LaunchPtr& launch : current_) tracker_.mark_launched(*launch, tracked);
}

TrackedStream& Launcher::stream_for(const Launch& launch) {
  if (launch.submission->capture) return capture_stream_;
  TrackedStream& tracked = launch.communicator().stream;
  if (tracked.stream.native() == nullptr)
    tracked.stream = streams_.emplace_back(detail::high_priority_stream(gpu_));
  return tracked;
}

void Launcher::admit(TrackedStream& stream) {
  const auto is_free = [](const TrackedStream* other) {
    return other == nullptr || other->finished >= other->launched;
  };
  auto* place = std::ranges::find(concurrent_, &stream);
  if (place == concurrent_.end()) place = std::ranges::find_if(concurrent_, is_free);
  if (place == concurrent_.end()) {
    displaced_.record((*--place)->stream);
    stream.stream.wait(displaced_);
  }
  *place = &stream;
  std::rotate(concurrent_.begin(), place, place + 1);
}

void Launcher::prepare_communicator(Launch& launch) {
  Communicator& communicator = launch.communicator();
  if (!communicator.join_started()) {
    throw BackendError(launch.submission->capture
                           ? "NCCL cannot create a communicator during the capture of a CUDA "
                             "graph; run the same calls once before you capture them"
                           : "its communicator could not be created");
  }
  communicator.await_join();
  for (const auto& buffer : std::exchange(launch.new_buffers, {}))
    buffer->register_with(communicator);
}

bool Launcher::is_capturing(std::uint64_t capture) const {
  return detail::cuda().capture_id(capture_stream_.stream) == capture;
}

void Launcher::drain() {
  const std::scoped_lock lock(mutex_);
  for (const Stream& stream : streams_) detail::release_quietly([&] { stream.synchronize(); });
}

}  // namespace rankwise::nccl
