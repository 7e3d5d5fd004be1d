// Implements SymmetricMemory. It checks each call's arguments, and passes the call to the
// Allocation.

#include "rankwise/symmetric.hpp"

#include <fmt/format.h>

#include "symmetric/allocation.hpp"

namespace rankwise {
namespace {

using detail::Allocation;

Operation make_window_call(const Allocation& memory, CallKind kind, const Tensor& own, int peer,
                           CallSite site) {
  Operation call{.kind = kind,
                 .group = memory.member().group(),
                 .in = own,
                 .out = own,
                 .peer = peer,
                 .site = std::move(site),
                 .internal = {.window = memory.window()}};
  if (peer < 0 || peer >= call.group->size())
    calls::refuse(call, calls::no_member(*call.group, "peer", peer));
  return call;
}

void put_or_get(const Allocation& memory, CallKind kind, const Tensor& own, int peer,
                std::int64_t offset, CallSite site) {
  const Tensor& data = memory.window()->own.data;
  Operation call = make_window_call(memory, kind, own.name().empty() ? own.named(data.name()) : own,
                                    peer, std::move(site));
  const auto require = [&](bool holds, std::string_view rule) {
    if (holds) return;
    calls::refuse(call, fmt::format("its tensor is {}, its offset {} and the memory {}, but {}",
                                    to_string(own), offset, to_string(data), rule));
  };
  require(own.dtype() == data.dtype(), "they need one dtype");
  require((own.device() == Device::meta()) == (data.device() == Device::meta()),
          "meta goes only with meta");
  require(offset >= 0 && offset <= data.numel() - own.numel(), "it must lie within the memory");
  require(kind == CallKind::Put || !own.read_only(), "the tensor wraps const memory");
  call.internal.offset = offset;
  memory.call(std::move(call));
}

void signal_or_wait(const Allocation& memory, CallKind kind, int peer, int slot, CallSite site) {
  Operation call =
      make_window_call(memory, kind, Tensor().named(memory.options().name), peer, std::move(site));
  if (const int slots = memory.options().signal_slots; slot < 0 || slot >= slots)
    calls::refuse(call, fmt::format("the slot is {}, but there are 0 to {}", slot, slots - 1));
  call.internal.slot = slot;
  memory.call(std::move(call));
}

detail::WindowMemory shared_memory_of(const Allocation& memory, std::string_view function,
                                      int member, CallSite site) {
  const calls::Caller caller = memory.member().at(site);
  if (member < 0 || member >= caller.group->size())
    calls::refuse(function, caller, calls::no_member(*caller.group, "member", member));
  memory.member().rank()->require_running();
  if (memory.shared()) return memory.memory_of(member);
  calls::refuse(function, caller,
                fmt::format("this memory is not shared, {}; ask shared(), and else use put, get, "
                            "signal and wait",
                            memory.options().allow_sharing
                                ? "which takes the simulator, or GPUs with peer access on one host"
                                : "as allow_sharing is false"));
}

}  // namespace

SymmetricMemory::SymmetricMemory(const ProcessGroup& group, const Shape& shape, DType dtype,
                                 const SymmetricOptions& options, CallSite site)
    : allocation_(std::make_shared<Allocation>(group, Tensor::zeros(shape, dtype, Device::meta()),
                                               options, site)) {}

SymmetricMemory SymmetricMemory::clone(CallSite site) const {
  return SymmetricMemory(
      std::make_shared<Allocation>(group(), tensor(), allocation_->options(), site));
}

const ProcessGroup& SymmetricMemory::group() const { return allocation_->group(); }
const Tensor& SymmetricMemory::tensor() const { return allocation_->window()->own.data; }
int SymmetricMemory::signal_slots() const { return allocation_->options().signal_slots; }

void SymmetricMemory::put(const Tensor& source, int peer, std::int64_t offset,
                          CallSite site) const {
  put_or_get(*allocation_, CallKind::Put, source, peer, offset, std::move(site));
}

void SymmetricMemory::get(const Tensor& out, int peer, std::int64_t offset, CallSite site) const {
  put_or_get(*allocation_, CallKind::Get, out, peer, offset, std::move(site));
}

void SymmetricMemory::signal(int peer, int slot, CallSite site) const {
  signal_or_wait(*allocation_, CallKind::Signal, peer, slot, std::move(site));
}

void SymmetricMemory::wait(int peer, int slot, CallSite site) const {
  signal_or_wait(*allocation_, CallKind::WaitSignal, peer, slot, std::move(site));
}

bool SymmetricMemory::shared() const { return allocation_->shared(); }

Tensor SymmetricMemory::peer(int member, CallSite site) const {
  return shared_memory_of(*allocation_, "peer", member, std::move(site)).data;
}

Tensor SymmetricMemory::signal_pad(int member, CallSite site) const {
  Tensor pad = shared_memory_of(*allocation_, "signal_pad", member, std::move(site)).pad;
  allocation_->expose_signal_pad(member);
  return pad;
}

bool is_symmetric(const ProcessGroup& group, const Tensor& tensor) {
  return detail::Rank::of(group).windows().holds(detail::member_of(group)->group()->id, tensor);
}

}  // namespace rankwise
