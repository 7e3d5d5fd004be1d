// Implements the Driver of a virtual GPU: its memory, kernels, streams and events.

#include "gpu/virtual_gpu.hpp"

#include <fmt/format.h>

#include <cstring>

#include "gpu/kernel_time.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/config/gpu_tuning.hpp"
#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise::sim {

using detail::GpuEvent;
using detail::location_of;

namespace {

/// The host is at most this many launches ahead of a stream, as on CUDA. Once it is, it waits until
/// the oldest batch of them has ended, so that it need not park for every kernel.
constexpr std::size_t kLaunchQueueLength = 1024;
constexpr std::size_t kLaunchesPerBatch = 32;

BackendError captured_work_error(const CallSite& site) {
  return BackendError(
      fmt::format("the host cannot wait at {} for work that is being captured into a graph",
                  location_of(site)));
}

}  // namespace

GpuOptions gpu_options_of(const Config& config) {
  const bool overlaps = detail::has_virtual_gpus(config) && config.world_size > 1;
  return {detail::has_virtual_gpus(config),
          config.device != "meta",
          config.sim.cluster.gpu,
          config.timeout,
          KernelModel(config.sim.cluster),
          overlaps ? detail::gpu_tuning_of(config.sim.cluster).overlap_slowdown : 0};
}

VirtualGpu::VirtualGpu(int index, std::shared_ptr<const GpuOptions> options)
    : index_(index),
      options_(std::move(options)),
      memory_(std::make_shared<GpuMemory>(options_->has_values, options_->hardware.memory)) {}

GpuLock VirtualGpu::lock() {
  std::unique_lock held(mutex_);
  note_memory_changes();
  return held;
}

void VirtualGpu::note_memory_changes() {
  const std::vector<Region> released = memory_->take_released();
  for (const Region& region : released) races_.forget(region.begin, region.end);
  if (released.empty() || !on_events_) return;
  // The clock moves only under this lock, so it still shows the time of those changes.
  if (const std::int64_t bytes = memory_->table().use().bytes; bytes != traced_bytes_) {
    events_.push_back({GpuEvent::Kind::Memory, host_->now(), host_->now()});
    events_.back().bytes = traced_bytes_ = bytes;
  }
}

bool VirtualGpu::is_foreign_thread() const {
  if (detached_) return false;
  const std::shared_ptr<detail::Rank> rank = detail::rank_of_this_thread().lock();
  const auto* own = rank ? static_cast<VirtualGpu*>(rank->virtual_gpu().driver.get()) : nullptr;
  return own != nullptr && own != this && own->options_ == options_;
}

GpuLock VirtualGpu::enter(std::string_view what, const CallSite& site) {
  if (const char* callback = detail::CallbackScope::current(); callback != nullptr && !detached_) {
    throw UsageError(fmt::format("the {} at {} uses a virtual GPU within the config's {}", what,
                                 location_of(site), callback));
  }
  if (is_foreign_thread()) {
    throw UsageError(fmt::format(
        "the {} at {} uses the GPU of rank {} from another rank\n"
        "hint: each rank makes its own tensors, streams and events, on its own world.device()",
        what, location_of(site), index_));
  }
  return lock();
}

VirtualGpu::StreamState& VirtualGpu::state_of(const Stream& stream) {
  auto* state = static_cast<StreamState*>(Driver::state_of(stream).get());
  return state != nullptr ? *state : default_stream_;
}

VirtualGpu::EventState& VirtualGpu::state_of(const Event& event) {
  return *static_cast<EventState*>(Driver::state_of(event).get());
}

Tensor VirtualGpu::allocate(const Tensor& like, const Device& device, bool /*zeroed*/,
                            const CallSite& site) {
  std::unique_lock held = enter("allocation", site);
  Tensor tensor = memory_->allocate(like, device, site);
  note_memory_changes();
  if (bodies_.declare_temporary(tensor)) {
    // The body may write the tensor, and the tensor may outlive the body.
    StreamState& stream = state_of(Stream::current(device));
    races_.add_kernel(stream.order,
                      {.kind = Task::Kind::Library,
                       .name = "the body that made it",
                       .site = site,
                       .stream = stream.name},
                      accesses_of({.writes = {tensor}}));
  }
  report_events(std::move(held), /*enough=*/64);
  return tensor;
}

void VirtualGpu::copy(const Tensor& to, const Tensor& from, const CallSite& site) {
  const bool reads = detail::is_virtual(from.device());
  const bool writes = detail::is_virtual(to.device());
  Kernel kernel{!writes ? "copy to the host" : !reads ? "copy from the host" : "copy"};
  if (reads) kernel.reads = {from};
  if (writes) kernel.writes = {to};
  if (reads != writes) kernel.time = host_copy_time(to.bytes(), options_->kernels);
  const auto move = [out = to.data(), in = from.data(), bytes = to.bytes()] {
    std::memmove(out, in, bytes);
  };
  const Stream stream = Stream::current(device());
  if (reads != writes && capturing(stream)) throw captured_work_error(site);
  launch(stream, kernel, move, detail::BodyKind::Library, site);
  if (reads != writes && !bodies_.inside()) synchronize(stream, site);
  if (!writes && !has_values() && to.data() != nullptr) std::memset(to.data(), 0, to.bytes());
}

void VirtualGpu::clear(const Tensor& tensor, const CallSite& site) {
  const auto fill = [out = tensor.data(), bytes = tensor.bytes()] { std::memset(out, 0, bytes); };
  launch(Stream::current(device()), {"clear", {}, {tensor}}, fill, detail::BodyKind::Library, site);
}

Stream VirtualGpu::create_stream(const Device& device, const CallSite& site) {
  const std::unique_lock held = enter("new stream", site);
  return make<Stream>(device, std::make_shared<StreamState>(StreamState{{++streams_made_, site}}));
}

Event VirtualGpu::create_event(const Device& device) {
  return make<Event>(device, std::make_shared<EventState>());
}

void VirtualGpu::launch(const Stream& stream, const Kernel& kernel,
                        const std::function<void()>& body, detail::BodyKind kind,
                        const CallSite& site) {
  queue_kernel(stream, kernel, body, kind, site, /*in_graph=*/false);
}

// The wait cannot hang a correct program. It needs only the partners of calls that a stream has
// waited for, and such a wait may block the host anyway.
void VirtualGpu::enter_launch_queue(StreamState& stream, const CallSite& site) {
  const std::uint64_t earlier = stream.launches++;
  if (!timeline_ || earlier == 0 || earlier % kLaunchesPerBatch != 0) return;
  stream.batch_ends.push_back(timeline_->record(stream.queue));
  if (stream.batch_ends.size() < kLaunchQueueLength / kLaunchesPerBatch) return;
  const std::shared_ptr<Moment> oldest = std::move(stream.batch_ends.front());
  stream.batch_ends.erase(stream.batch_ends.begin());
  const Time start = host_->now();
  if (!oldest->time && Timeline::blocker_of(*oldest))
    await_data(
        [&] { return fmt::format("the launch into a full queue at {}", location_of(site)); });
  await(*oldest);
  trace_wait(start, site);
}

void VirtualGpu::queue_kernel(const Stream& stream, const Kernel& kernel,
                              const std::function<void()>& body, detail::BodyKind kind,
                              const CallSite& site, bool in_graph) {
  StreamState& state = state_of(stream);
  if (bodies_.inside()) {
    bodies_.add_part(kernel, &state, site);
    if (body) body();
    return;
  }
  std::vector<Access> accesses = accesses_of(kernel);
  const Work time = kernel_time(kernel, accesses, options_->kernels);
  if (time > kEndOfTime) {
    throw UsageError(fmt::format("{}: it would take longer than the 100 years of the virtual clock",
                                 detail::kernel_text(kernel.name, site)));
  }
  std::unique_lock held = enter("kernel", site);
  if (capture_of(state)) return capture_kernel(state, kernel, body, kind, site);
  if (!in_graph) enter_launch_queue(state, site);
  const Task::Kind origin =
      kind == detail::BodyKind::Library ? Task::Kind::Library : Task::Kind::Kernel;
  races_.add_kernel(state.order,
                    {.kind = origin, .name = kernel.name, .site = site, .stream = state.name},
                    accesses);
  if (timeline_) {
    std::unique_ptr<GpuEvent> event;
    if (on_events_) {
      event = std::make_unique<GpuEvent>(
          GpuEvent{.name = kernel.name,
                   .site = site,
                   .stream = state.name,
                   .bytes = static_cast<std::int64_t>(bytes_moved(accesses)),
                   .spans = spans_});
    }
    host_->note_kernel();
    timeline_->run(state.queue, time, std::move(event));
  }
  const bool runs = has_values() && body;
  const auto next = [&] {
    return kind == detail::BodyKind::Library
               ? fmt::format("the {} at {}", kernel.name, location_of(site))
               : "the " + detail::kernel_text(kernel.name, site);
  };
  if (runs && !await_data(next)) throw_failure();
  report_events(std::move(held), /*enough=*/64);
  if (runs) bodies_.run(kernel, std::move(accesses), &state, body, kind, site);
}

VirtualGpu::EventState VirtualGpu::recording_of(StreamState& stream, const CallSite& site) {
  if (const auto graph = capture_of(stream))
    return {.source = Recording{site}, .graph = graph, .mark = graph->record(stream.branch, site)};
  return {races_.recorded(stream.order), timeline_ ? timeline_->record(stream.queue) : nullptr,
          Recording{site, stream.name.number}};
}

void VirtualGpu::record(const Stream& stream, const Event& event, const CallSite& site) {
  bodies_.require_outside("record", site);
  const std::unique_lock held = enter("record", site);
  state_of(event) = recording_of(state_of(stream), site);
  if (host_ != nullptr) state_of(event).recorded_at = host_->now();
}

void VirtualGpu::wait(const Stream& stream, const Event& event, const CallSite& site) {
  bodies_.require_outside("wait", site);
  if (event.device() != stream.device()) return event.synchronize(site);
  const std::unique_lock held = enter("wait", site);
  const EventState& recording = state_of(event);
  if (capture_wait(state_of(stream), recording, site)) return;
  races_.stream_waits(state_of(stream).order, recording.clock, site, recording.source);
  if (timeline_ && recording.moment) timeline_->wait(state_of(stream).queue, recording.moment);
}

void VirtualGpu::synchronize(const Stream& stream, const CallSite& site) {
  bodies_.require_outside("synchronize", site);
  std::unique_lock held = enter("synchronize", site);
  const EventState recording = recording_of(state_of(stream), site);
  block(recording, std::move(held), site);
}

void VirtualGpu::synchronize(const Event& event, const CallSite& site) {
  // Ranks may share a host event. Only the rank that recorded it has a time to wait for.
  if (!visible() && is_foreign_thread()) return;
  bodies_.require_outside("synchronize", site);
  std::unique_lock held = enter("synchronize", site);
  const EventState recording = state_of(event);
  block(recording, std::move(held), site);
}

void VirtualGpu::block(const EventState& recording, GpuLock held, const CallSite& site) {
  if (recording.mark) throw captured_work_error(site);
  races_.host_waits(recording.clock);
  if (host_ == nullptr || !recording.moment) return;
  const bool was_running = !host_->failure();
  const Time start = host_->now();
  const bool has_data = await_data(
      [&] { return fmt::format("the host's wait for the GPU at {}", location_of(site)); });
  await(*recording.moment);
  trace_wait(start, site);
  if (!has_data || (was_running && host_->failure())) throw_failure();
  report_events(std::move(held), /*enough=*/1);
}

void VirtualGpu::await(const Moment& moment) {
  while (!moment.time) {
    if (const std::shared_ptr<RequestTiming> call = Timeline::blocker_of(moment)) {
      host_->await_end(*call, host_->now() + options_->timeout);
    } else {
      timeline_->await_kernels([&] { return moment.time || Timeline::blocker_of(moment); });
    }
  }
  host_->advance_to(*moment.time);
}

bool VirtualGpu::done(const Event& event, const CallSite& site) {
  bodies_.require_outside("test of an event", site);
  const std::unique_lock held = enter("test of an event", site);
  const EventState recording = state_of(event);
  if (recording.mark) throw captured_work_error(site);
  if (host_ != nullptr && recording.moment) {
    const Moment& moment = *recording.moment;
    const bool was_running = !host_->failure();
    const bool has_data =
        await_data([&] { return fmt::format("the test of an event at {}", location_of(site)); });
    if (!moment.time) timeline_->end_past_kernels();
    if (moment.time) {
      host_->poll_time(recording.moment, *moment.time);
    } else if (const std::shared_ptr<RequestTiming> call = Timeline::blocker_of(moment)) {
      host_->poll_end(call, host_->now() + options_->timeout);
    } else {
      host_->poll_time(recording.moment, timeline_->next_kernel_end());
    }
    if (!host_->has_gpu_calls()) timeline_->end_kernels(host_->now());
    if (!has_data || (was_running && host_->failure())) throw_failure();
    if (!host_->failure() && moment.time.value_or(kNever) > host_->now()) return false;
  }
  races_.host_waits(recording.clock);
  return true;
}

void VirtualGpu::throw_failure() const {
  if (std::uncaught_exceptions() > 0) return;
  const std::shared_ptr<detail::Rank> rank = detail::rank_of_this_thread().lock();
  const detail::ElasticMember* member = rank ? rank->helper_state().elastic_member : nullptr;
  if (member != nullptr && (member->updating || std::current_exception() == host_->failure()))
    return;
  std::rethrow_exception(host_->failure());
}

void VirtualGpu::trace_wait(Time start, const CallSite& site) {
  if (on_events_ && host_->now() > start)
    events_.push_back(
        {.kind = GpuEvent::Kind::Synchronize, .from = start, .to = host_->now(), .site = site});
}

void VirtualGpu::report_events(GpuLock held, std::size_t enough) {
  if (events_.size() < enough) return;
  const std::function<void()> on_events = on_events_;
  held.unlock();
  if (on_events) on_events();
}

}  // namespace rankwise::sim
