// Implements the Driver of the host, where all work is done at once.

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "device/drivers.hpp"
#include "rankwise/detail/never_destroyed.hpp"

namespace rankwise::detail {
namespace {

constexpr std::size_t kHostAlignment = 64;

struct HostEvent {
  std::mutex mutex;
  Event awaited;
};

HostEvent* host_event_of(const Event& event) {
  return is_gpu(event.device()) ? nullptr : static_cast<HostEvent*>(Driver::state_of(event).get());
}

class HostDriver final : public Driver {
 public:
  // The memory is aligned by hand, because only calloc can return fresh pages without zeroing
  // them a second time.
  Tensor allocate(const Tensor& like, const Device& device, bool /*zeroed*/,
                  const CallSite& /*site*/) override {
    if (device.kind == Device::Kind::Meta) return placed_at(like, nullptr, device);
    std::size_t space = like.bytes() + kHostAlignment;
    void* memory = std::calloc(space, 1);
    if (memory == nullptr) {
      throw BackendError(fmt::format("out of memory: {}{} needs {} bytes", to_string(like.dtype()),
                                     to_string(like.shape()), like.bytes()));
    }
    std::shared_ptr<void> owner(memory, std::free);
    return placed_at(like, std::align(kHostAlignment, like.bytes(), memory, space), device,
                     std::move(owner));
  }

  MemoryUse memory_use(const Device& /*device*/) override { return {}; }

  void require_values(const Tensor& tensor, const CallSite& /*site*/) override {
    if (tensor.device().kind == Device::Kind::Meta)
      throw UsageError(fmt::format("{} has no elements on the host", to_string(tensor)));
  }

  void copy(const Tensor& to, const Tensor& from, const CallSite& /*site*/) override {
    std::memmove(to.data(), from.data(), to.bytes());
  }

  void clear(const Tensor& tensor, const CallSite& /*site*/) override {
    if (tensor.data() != nullptr) std::memset(tensor.data(), 0, tensor.bytes());
  }

  Stream create_stream(const Device& /*device*/, const CallSite& /*site*/) override { return {}; }

  Event create_event(const Device& /*device*/) override {
    return make<Event>(Device::cpu(), std::make_shared<HostEvent>());
  }

  void launch(const Stream& /*stream*/, const Kernel& kernel, const std::function<void()>& body,
              BodyKind /*kind*/, const CallSite& /*site*/) override {
    const auto is_meta = [](const Tensor& tensor) { return tensor.device() == Device::meta(); };
    if (body && std::ranges::none_of(kernel.reads, is_meta) &&
        std::ranges::none_of(kernel.writes, is_meta))
      body();
  }

  void record(const Stream& /*stream*/, const Event& event, const CallSite& /*site*/) override {
    set_awaited_event(event, Event());
  }

  void wait(const Stream& /*stream*/, const Event& event, const CallSite& site) override {
    event.synchronize(site);
  }

  void synchronize(const Stream& /*stream*/, const CallSite& /*site*/) override {}

  void synchronize(const Event& event, const CallSite& site) override {
    if (const Event awaited = awaited_event(event); is_gpu(awaited.device()))
      awaited.synchronize(site);
  }

  // A host event is always done, so asking for that is a wait.
  bool done(const Event& event, const CallSite& site) override {
    synchronize(event, site);
    return true;
  }
};

}  // namespace

Driver& host_driver() { return never_destroyed<HostDriver>(); }

bool set_awaited_event(const Event& host_event, Event awaited) {
  HostEvent* state = host_event_of(host_event);
  if (state == nullptr) return false;
  const std::scoped_lock lock(state->mutex);
  state->awaited = std::move(awaited);
  return true;
}

Event awaited_event(const Event& host_event) {
  HostEvent* state = host_event_of(host_event);
  if (state == nullptr) return {};
  const std::scoped_lock lock(state->mutex);
  return state->awaited;
}

}  // namespace rankwise::detail
