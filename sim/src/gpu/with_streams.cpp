// Implements with_streams(). The scheduler knows no virtual GPU. It gets a copy of each request on
// one, whose tensors are the same memory as host tensors, or are on Device::meta().

#include "gpu/with_streams.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "rankwise/detail/operation/decorator.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise::sim {
namespace {

bool needs_no_guard(const Operation& call) {
  return is_on_virtual_gpu(call) || call.kind == CallKind::Barrier;
}

std::shared_ptr<Request> without_gpu(const Request& request, bool moves_data) {
  const auto view = [&](const Tensor& tensor) {
    return moves_data && detail::is_virtual(tensor.device())
               ? detail::placed_at(tensor, tensor.data(), Device::cpu())
               : detail::simulator_view(tensor);
  };
  std::vector<Operation> calls = request.operations();
  for (Operation& call : calls) {
    call.internal.views_gpu = detail::is_virtual(call.device());
    call.in = view(call.in);
    call.out = view(call.out);
  }
  return std::make_shared<Request>(std::move(calls), request.blocking());
}

/// A request that has a timing, until its first wait.
struct OpenRequest {
  std::shared_ptr<Request> request;
  QueuedRequest queued;
  /// It is null unless the request has tensors on the GPU.
  std::shared_ptr<Request> copy;

  /// Returns whether all its tensors are on the GPU, in which case it bypasses the race guard.
  bool on_gpu() const { return copy && std::ranges::all_of(request->operations(), needs_no_guard); }
};

class WithStreams final : public detail::Decorator, public detail::Simulator {
 public:
  WithStreams(std::unique_ptr<CommunicationPrimitive> guarded, SimulatedRank& host, int rank,
              std::shared_ptr<VirtualGpu> gpu)
      : Decorator(std::move(guarded)), host_(host), gpu_(std::move(gpu)) {
    const std::unique_lock held = gpu_->lock();
    gpu_->attach(host, rank);
  }

  ~WithStreams() override {
    const std::unique_lock held = gpu_->lock();
    gpu_->detach();
  }

  void submit(std::shared_ptr<Request> request) override {
    const std::unique_lock held = gpu_->lock();
    refuse_in_body(*request);
    if (gpu_->visible()) refuse_gpu_memory_on_host(*request);
    gpu_->await_data([&] { return call_text(*request); });
    const bool uses_gpu = std::ranges::any_of(request->operations(), is_on_virtual_gpu);
    // An invisible GPU has a current stream only for a call that follows a host event.
    const bool follows_stream =
        uses_gpu || (!gpu_->visible() && detail::Driver::state_of(Stream::current(gpu_->device())));
    if (!follows_stream && request->blocking()) {
      gpu_->will_submit(nullptr, {});
      host_.time_next_request(nullptr);
      return inner().submit(std::move(request));
    }
    OpenRequest open{
        request, {}, uses_gpu ? without_gpu(*request, gpu_->moves_call_data()) : nullptr};
    try {
      if (follows_stream && !failure()) open.queued = gpu_->queue(*request);
    } catch (const Error&) {
      inner().abort(std::current_exception());
    }
    open.queued.timing->completes_early = open.on_gpu();
    gpu_->will_submit(open.queued.timing, open.queued.order);
    host_.time_next_request(open.queued.timing);
    (open.on_gpu() ? host_ : inner()).submit(open.copy ? open.copy : request);
    open_.emplace(request.get(), std::move(open));
  }

  void wait(const Request& request, Time deadline) override {
    const std::unique_lock held = gpu_->lock();
    const auto entry = open_.extract(&request);
    if (!entry && request.finished()) return inner().wait(request, deadline);
    refuse_in_body(request);
    gpu_->await_data([&] { return "the host's wait for " + call_text(request); });
    if (!entry) return inner().wait(request, deadline);
    const OpenRequest& open = entry.mapped();
    RequestTiming& timing = *open.queued.timing;
    host_.await_end(timing, deadline);
    gpu_->host_waited(open.queued);
    if (!open.copy) return inner().wait(request, deadline);
    if (!open.on_gpu()) wait_for_mixed(open, deadline);
    detail::complete_all(*open.request, timing.failed || open.copy->error() ? failure() : nullptr);
  }

  void poll(const Request& request, Time deadline) override {
    std::unique_lock held = gpu_->lock();
    refuse_in_body(request);
    gpu_->await_data([&] { return "the test of " + call_text(request); });
    const auto found = open_.find(&request);
    if (found == open_.end()) return inner().poll(request, deadline);
    const RequestTiming& timing = *found->second.queued.timing;
    host_.poll_end(found->second.queued.timing, deadline);
    if (!failure() && timing.end.value_or(kNever) > host_.now()) return;
    held.unlock();
    wait(request, deadline);
  }

  void abort(std::exception_ptr cause) override {
    const std::unique_lock held = gpu_->lock();
    inner().abort(std::move(cause));
  }

  void close() override {
    const std::unique_lock held = gpu_->lock();
    gpu_->finish();
    inner().close();
  }

  void elapse(Time duration) override {
    gpu_->require_outside_body("elapse", {});
    const std::unique_lock held = gpu_->lock();
    inner().elapse(duration);
  }

  Device gpu() const override { return gpu_->device(); }
  std::shared_ptr<detail::TrainingChecks> training_checks() const override {
    return host_.training_checks();
  }
  bool preempted() const override { return host_.preempted(); }

  std::optional<Event> end_event(const Request& request, Time timeout,
                                 const CallSite& site) override {
    const std::unique_lock held = gpu_->lock();
    const auto found = open_.find(&request);
    if (failure() || found == open_.end()) return std::nullopt;
    const OpenRequest& open = found->second;
    if (open.on_gpu()) {
      gpu_->expect_data(open.queued, request, timeout, site);
      detail::complete_all(*open.request, nullptr);
    } else {
      if (gpu_->visible()) return std::nullopt;
      // The program may use host tensors at once, so their data must move now.
      host_.hold(*open.queued.timing, host_.now() + timeout, nullptr);
      if (failure()) return std::nullopt;
      inner().wait(request, host_.now() + timeout);
      release_tensors(*open.queued.timing->request);
    }
    return gpu_->end_event(std::move(open_.extract(found).mapped().queued), site);
  }

  void launch_now(const Request& request, Time timeout) override {
    const std::unique_lock held = gpu_->lock();
    const auto found = open_.find(&request);
    if (found != open_.end() && found->second.on_gpu())
      gpu_->expect_data(found->second.queued, request, timeout, request.operations().front().site);
  }

  void finish_gpu() override {
    const std::unique_lock held = gpu_->lock();
    gpu_->finish();
  }

  void trace_gpu(std::function<void()> on_events) override {
    const std::unique_lock held = gpu_->lock();
    gpu_->trace(std::move(on_events));
  }

  std::vector<detail::GpuEvent> take_gpu_events() override {
    const std::unique_lock held = gpu_->lock();
    return gpu_->take_events();
  }

  void begin_span(detail::SpanName span) override {
    const std::unique_lock held = gpu_->lock();
    gpu_->begin_span(std::move(span));
  }

  void end_span(const detail::SpanName& span) override {
    const std::unique_lock held = gpu_->lock();
    gpu_->end_span(span);
  }

 private:
  static std::string call_text(const Request& request) {
    const Operation& call = request.operations().front();
    return fmt::format("the {} at {}", detail::name_of(call.kind), detail::location_of(call.site));
  }

  /// Ends the world if a kernel's body makes or waits for a call, which it would not under "meta".
  void refuse_in_body(const Request& request) {
    try {
      const Operation& call = request.operations().front();
      gpu_->require_outside_body(detail::name_of(call.kind), call.site);
    } catch (const UsageError&) {
      inner().abort(std::current_exception());
    }
  }

  /// Ends the world for a host tensor that wraps the GPU's memory, which would crash on a real GPU.
  void refuse_gpu_memory_on_host(const Request& request) {
    for (const Operation& call : request.operations()) {
      for (const Tensor* tensor : {&call.in, &call.out}) {
        if (tensor->device() != Device::cpu() || !gpu_->holds(*tensor)) continue;
        return inner().abort(std::make_exception_ptr(UsageError(
            fmt::format("{} takes {} as a tensor of the host, but its memory is on {}\n"
                        "hint: pass world.device() to Tensor::wrap",
                        call_text(request), to_string(*tensor), to_string(gpu_->device())))));
      }
    }
  }

  /// Lets the race guard copy back the outputs of a batch that also has host tensors.
  void wait_for_mixed(const OpenRequest& open, Time deadline) {
    if (open.request->abandoned()) abandon(*open.copy);
    inner().wait(*open.copy, deadline);
  }

  SimulatedRank& host_;
  std::shared_ptr<VirtualGpu> gpu_;
  std::unordered_map<const Request*, OpenRequest> open_;
};

}  // namespace

std::unique_ptr<CommunicationPrimitive> with_streams(
    std::unique_ptr<CommunicationPrimitive> guarded, SimulatedRank& host, int rank,
    std::shared_ptr<VirtualGpu> gpu) {
  return std::make_unique<WithStreams>(std::move(guarded), host, rank, std::move(gpu));
}

}  // namespace rankwise::sim
