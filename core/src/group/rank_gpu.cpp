// Implements the functions of Rank that concern streams, events and GPUs, real or virtual.

#include <fmt/format.h>

#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise::detail {

void Rank::wait(Pending& pending, const Stream& stream, const CallSite& site) {
  if (is_capturing(stream) != pending.captured) {
    throw UsageError(fmt::format(
        fmt::runtime(
            pending.captured
                ? "only a stream of the same capture can wait for the {} at {}, which was "
                  "captured into a CUDA graph"
                : "a stream that is being captured into a CUDA graph cannot wait for the {} "
                  "at {}, which was made outside the capture, or after() an event from outside it, "
                  "or has no tensors on the GPU"),
        name_of(pending.kind), location_of(pending.site)));
  }
  hand_over(pending, stream, site);
}

void Rank::record(Pending& pending, const Event& event, const CallSite& site) {
  if (!is_gpu(event.device())) return record_on_host(pending, event, site);
  const Stream& stream =
      (pending.captured ? captured_exit_streams_ : exit_streams_).on(event.device());
  pending.captured ? hand_over(pending, stream, site) : wait(pending, stream, site);
  if (!pending.error) event.record(stream, site);
}

// A rank with a virtual GPU blocks here, as it does on NCCL. For any other simulated rank, host
// events are the only way to write overlap, so the wait's time is left to whatever waits for them.
void Rank::record_on_host(Pending& pending, const Event& event, const CallSite& site) {
  const bool carries_time =
      set_awaited_event(event, Event()) && simulator_ != nullptr && !is_virtual(placement_.device);
  if (!carries_time) return wait(pending, Stream(), site);
  if (pending.request) {
    take_end_event(pending, site);
    if (!pending.end) return wait(pending);
    // The call's data is there, so test() must be true, as the done() of a host event is.
    const Event end = std::exchange(pending.end, Event::create(Device::cpu())).value();
    set_awaited_event(*pending.end, end);
  }
  if (pending.end) set_awaited_event(event, awaited_event(*pending.end));
}

void Rank::hand_over(Pending& pending, const Stream& stream, const CallSite& site) {
  if (pending.request && is_virtual(stream.device()) && stream.device() == virtual_gpu_)
    take_end_event(pending, site);
  if (pending.end) stream.wait(*pending.end, site);
  if (pending.launched) {
    virtual_gpu_.driver->capture_function(
        stream, "the wait at " + location_of(site),
        [handle = pending.launched, site](const Stream& own) { handle->wait(own, site); });
  }
  if (!pending.request) return;
  const std::chrono::nanoseconds start = primitive().now();
  if (!is_cuda(stream.device()) ||
      !primitive_->hand_over(*pending.request, stream, start + timeout_)) {
    return wait_until(pending, start, start + timeout_);
  }
  if (tracer_) tracer_->record_wait(*pending.request, start, primitive_->now());
  if (auto entry = unwaited_.extract(pending.id)) handed_over_.insert(std::move(entry));
}

// The call is a branch of the capture, so the capture fails if none of its streams waits for it.
CommHandle Rank::capture(const Stream& stream, const Operation& first,
                         std::function<CommHandle()> start_call) {
  require_running();
  auto pending = std::make_shared<Pending>();
  pending->id = ++handles_;
  pending->kind = first.kind;
  pending->captured = true;
  pending->site = first.site;
  pending->launched = std::make_shared<CommHandle>();
  const Event& end = pending->end.emplace(Event::create(virtual_gpu_));
  const Stream branch = Stream::create(virtual_gpu_, first.site);
  end.record(stream, first.site);
  branch.wait(end, first.site);
  virtual_gpu_.driver->capture_function(
      branch, fmt::format("the {} at {}", name_of(first.kind), location_of(first.site)),
      [handle = pending->launched, start = std::move(start_call)](const Stream&) {
        *handle = start();
      });
  end.record(branch, first.site);
  return {shared_from_this(), std::move(pending)};
}

void Rank::take_end_event(Pending& pending, const CallSite& site) {
  primitive();
  pending.end = simulator_->end_event(*pending.request, timeout_, site);
  if (pending.end) wait(pending);
}

void Rank::wait_for_end(Pending& pending, const CallSite& site) const {
  try {
    pending.end.value().synchronize(site);
    if (primitive_) require_running();
  } catch (const UsageError&) {
    throw;
  } catch (const Error&) {
    pending.error = std::current_exception();
  }
  pending.end.reset();
  pending.waited.store(true, std::memory_order_release);
}

BoundGpu Rank::bind_gpu(const Device& gpu) {
  const RankLock::Guard guard(lock_, {.function = "bind_gpu"});
  GpuBackend* backend = primitive().gpu_backend();
  if (backend == nullptr || placement_.gpu) throw UsageError("this rank cannot be given a GPU");
  const BoundGpu bound = backend->bind_gpu(gpu);
  placement_.gpu = gpu;
  placement_.bound = true;
  return bound;
}

void Rank::launch_now(const CommHandle& handle) {
  if (!handle.pending_) return;
  Rank& rank = *handle.rank_;
  const RankLock::Guard guard(rank.lock_, {.function = "wait"});
  if (!handle.pending_->request) return;
  if (rank.simulator_ != nullptr && !rank.ended())
    return rank.simulator_->launch_now(*handle.pending_->request, rank.timeout_);
  if (GpuBackend* backend = rank.primitive().gpu_backend())
    backend->launch_now(*handle.pending_->request, rank.primitive_->now() + rank.timeout_);
}

void Rank::prepare_graph_launch() {
  require_running();
  release_handed_over();
  for (const auto& [id, pending] : unwaited_) {
    if (pending->captured) throw unwaited_capture_error(*pending->request);
  }
}

void Rank::wait_in_background(const CommHandle& handle) {
  const Pending& pending = *handle.pending_;
  if (pending.error) std::rethrow_exception(pending.error);
  primitive_->gpu_backend()->wait_in_background(*pending.request, primitive_->now() + timeout_);
  handed_over_.insert(unwaited_.extract(pending.id));
}

void Rank::wait_for_queued_calls() {
  const RankLock::Guard guard(lock_, {.function = "wait"});
  for (auto next = handed_over_.begin(); next != handed_over_.end();) {
    const std::shared_ptr<Pending> pending = (next++)->second;
    if (!pending->captured) wait(*pending);
  }
  require_running();
}

}  // namespace rankwise::detail
