// Implements Stream, Event and StreamScope. It checks the arguments, and leaves the rest to the
// device's Driver. Each thread has its own stack of StreamScopes, which determines its current
// streams.

#include "rankwise/stream.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <utility>

#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise {
namespace {

using detail::Driver;
using detail::driver_of;

thread_local const StreamScope* innermost = nullptr;

template <class Handle>
Handle borrow(void* native, const Device& device, std::string_view what) {
  if (!detail::is_cuda(device)) {
    throw UsageError(fmt::format("a CUDA {} cannot be on {}", what, to_string(device)));
  }
  detail::require_gpu(device);
  return Driver::make<Handle>(device, {std::shared_ptr<void>(), native});
}

/// A real GPU may reach the memory of its peers. The host's stream also serves Device::meta().
bool can_reach(const Device& stream, const Device& tensor) {
  if (detail::is_cuda(stream)) return detail::is_cuda(tensor);
  return detail::is_gpu(stream) ? tensor == stream : !detail::is_gpu(tensor);
}

/// Names `other` so that it cannot be taken for `own`.
std::string other_device_text(const Device& other, const Device& own) {
  if (other == Device::meta()) return "Device::meta(), which is no GPU; use world.device()";
  return to_string(other) + (to_string(other) == to_string(own) ? " of another world" : "");
}

/// Returns a size in Kernel::computes that is out of range, if there is one.
std::optional<std::int64_t> invalid_size(const Kernel& kernel) {
  std::array<std::int64_t, 5> sizes{};
  if (const auto* p = std::get_if<Kernel::Product>(&kernel.computes)) sizes = {p->m, p->n, p->k};
  if (const auto* a = std::get_if<Kernel::Attention>(&kernel.computes))
    sizes = {a->sequences, a->heads, a->queries, a->keys, a->head_size};
  for (const std::int64_t size : sizes) {
    if (size < 0 || size > std::int64_t{1} << 31) return size;
  }
  return std::nullopt;
}

void require_valid(const Kernel& kernel, const Device& device, const CallSite& site) {
  const auto refuse = [&](const std::string& why) {
    throw UsageError(fmt::format("{}: {}", detail::kernel_text(kernel.name, site), why));
  };
  if (!std::isfinite(kernel.flops) || kernel.flops < 0)
    refuse(fmt::format("its flops are {}, but must be finite and at least 0", kernel.flops));
  if (const std::optional<std::int64_t> size = invalid_size(kernel))
    refuse(fmt::format("it computes with a size of {}, but each must be from 0 to 2^31", *size));
  if (kernel.time && (kernel.time->count() < 0 || *kernel.time > std::chrono::years(100)))
    refuse(fmt::format("its time is {} ns, but must be from 0 to 100 years", kernel.time->count()));
  const std::string_view what = kernel.name.empty() ? "a kernel" : std::string_view(kernel.name);
  for (const auto* tensors : {&kernel.reads, &kernel.writes}) {
    const bool written = tensors == &kernel.writes;
    for (const Tensor& tensor : *tensors) {
      if (tensor.numel() > 0 && !can_reach(device, tensor.device())) {
        refuse(fmt::format("its stream is on {}, but {} is on {}", to_string(device),
                           detail::tensor_text(tensor),
                           other_device_text(tensor.device(), device)));
      }
      if (written && tensor.read_only())
        refuse(fmt::format("it writes {}, which wraps const memory", to_string(tensor)));
      (written ? detail::check_local_write : detail::check_local_read)(tensor, what, site);
    }
  }
}

void check_and_launch(const Stream& stream, const Kernel& kernel, const std::function<void()>& body,
                      detail::BodyKind kind, const CallSite& site) {
  const Device device = stream.device();
  require_valid(kernel, device, site);
  const StreamScope scope(stream);
  driver_of(device).launch(stream, kernel, body, kind, site);
}

}  // namespace

Stream Stream::create(const Device& device, const CallSite& site) {
  return driver_of(device).create_stream(device, site);
}

Stream Stream::wrap(CUstream_st* stream, const Device& device) {
  if (stream == nullptr && detail::is_virtual(device)) return Driver::make<Stream>(device, nullptr);
  return borrow<Stream>(stream, device, "stream");
}

Stream Stream::current(const Device& device) {
  if (!detail::is_gpu(device)) return {};
  for (const StreamScope* scope = innermost; scope != nullptr; scope = scope->outer_) {
    if (scope->stream_.device_ == device) return scope->stream_;
  }
  return wrap(nullptr, device);
}

CUstream_st* Stream::native() const {
  if (detail::is_virtual(device_)) device_.driver->on_native_stream();
  return detail::is_cuda(device_) ? static_cast<CUstream_st*>(state_.get()) : nullptr;
}

void Stream::launch(const Kernel& kernel, const std::function<void()>& body,
                    const CallSite& site) const {
  check_and_launch(*this, kernel, body, detail::BodyKind::Launch, site);
}

void detail::launch_for_each(const Stream& stream, const Kernel& kernel,
                             const std::function<void()>& body, const CallSite& site) {
  check_and_launch(stream, kernel, body, BodyKind::ForEach, site);
}

void Stream::wait(const Event& event, const CallSite& site) const {
  driver_of(device_).wait(*this, event, site);
}

void Stream::synchronize(const CallSite& site) const {
  driver_of(device_).synchronize(*this, site);
}

Event Event::create(const Device& device) { return driver_of(device).create_event(device); }

Event Event::wrap(CUevent_st* event, const Device& device) {
  if (event == nullptr) throw UsageError("cannot wrap a null pointer as an event");
  return borrow<Event>(event, device, "event");
}

void Event::record(const Stream& stream, const CallSite& site) const {
  if (stream.device() != device_) {
    throw UsageError(
        fmt::format("an event on {} cannot record a stream on {}, at {}; make it by "
                    "Event::create(stream.device())",
                    to_string(device_), other_device_text(stream.device(), device_),
                    detail::location_of(site)));
  }
  driver_of(device_).record(stream, *this, site);
}

bool Event::done(const CallSite& site) const { return driver_of(device_).done(*this, site); }

void Event::synchronize(const CallSite& site) const { driver_of(device_).synchronize(*this, site); }

StreamScope::StreamScope(Stream stream)
    : stream_(std::move(stream)), outer_(std::exchange(innermost, this)) {}

StreamScope::~StreamScope() { innermost = outer_; }

}  // namespace rankwise
