// Implements Allocation. One block of memory holds the signal pad and then the data, so that a peer
// reaches both through one mapping.

#include "symmetric/allocation.hpp"

#include <fmt/format.h>

#include "rankwise/detail/diagnosis/hang_analysis.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/operation/signature.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "symmetric/peer_memory.hpp"

namespace rankwise::detail {
namespace {

constexpr int kMaxSlots = 4096;

std::size_t rounded_up(std::size_t bytes, std::size_t step) {
  return (bytes + step - 1) / step * step;
}

std::string options_text(const SymmetricOptions& options) {
  return fmt::format("{} slots{}{}", options.signal_slots,
                     is_gpu(*options.device) ? ", on a GPU" : "",
                     options.allow_sharing ? "" : ", not shared");
}

void require_valid(const HelperCall& call, const SymmetricOptions& options) {
  if (options.signal_slots < 1 || options.signal_slots > kMaxSlots) {
    call.refuse(fmt::format("signal_slots is {}, but must be from 1 to {}", options.signal_slots,
                            kMaxSlots));
  }
  if (const std::string why = Rank::of(call.group).why_unusable(*options.device); !why.empty())
    call.refuse(why);
}

}  // namespace

Allocation::Allocation(const ProcessGroup& group, const Tensor& like, SymmetricOptions options,
                       const CallSite& site)
    : group_(group), options_(std::move(options)) {
  const HelperCall helper("symmetric_memory", group, site);
  const Device device = options_.device.emplace(options_.device.value_or(group.device()));
  require_valid(helper, options_);
  check_local_read(like, "SymmetricMemory::clone", site);
  Rank& rank = Rank::of(group);
  const RankLock::Guard guard(rank.lock(), {.function = "symmetric_memory", .site = site});
  // Dropped windows can be freed only when the work queued on them has finished.
  Stream::current(device).synchronize(site);
  rank.release_dropped_windows();
  const bool maps = is_cuda(device) && options_.allow_sharing && rank.has_real_backend();
  const bool meta = device == Device::meta();
  const Tensor block =
      Tensor::zeros(
          {rounded_up(pad_bytes() + (meta ? 0 : like.bytes()), maps ? kSharedPageBytes : 1)},
          DType::UInt8, meta ? Device::cpu() : device, site)
          .named(options_.name);
  window_->own = views_of_block(block, like);
  window_->options_text = options_text(options_);
  if (like.device() != Device::meta()) window_->own.data.copy_from(like, site);
  Stream::current(device).synchronize(site);

  member_ = member_of(helper.group)->allocate(window_, site);
  rank.windows().add(member_of(group)->group()->id, window_);
  if (const auto blocks =
          maps ? map_peer_blocks(helper, block, !rank.is_process()) : std::nullopt) {
    for (const Tensor& theirs : *blocks) window_->mapped.push_back(views_of_block(theirs, like));
    polling_stream_ = Stream::create(device);
    preceding_work_ = Event::create(device);
  }
  shared_ = !window_->mapped.empty() ||
            (options_.allow_sharing && window_->service->memory_of(group.rank()));
}

// NOLINTNEXTLINE(bugprone-exception-escape): when_free() waits instead of throwing.
Allocation::~Allocation() {
  Rank& rank = *member_->rank();
  if (rank.forked()) return;
  const auto guard = RankLock::Guard::when_free(rank.lock());
  rank.windows().drop(*window_);
  // While an exception unwinds the stack, the rank does not leave the window yet. The peers should
  // learn of the exception first, or they would report a deadlock.
  if (std::uncaught_exceptions() <= exceptions_at_start_) rank.release_dropped_windows();
}

std::size_t Allocation::pad_bytes() const {
  return rounded_up(sizeof(std::uint64_t) * group_.size() * options_.signal_slots, 256);
}

WindowMemory Allocation::views_of_block(const Tensor& block, const Tensor& like) const {
  const auto view = [&](std::size_t offset, const Shape& shape, DType dtype, const Device& device) {
    return Tensor::wrap(static_cast<std::byte*>(block.data()) + offset, shape, dtype, device,
                        std::make_shared<Tensor>(block));
  };
  return {view(pad_bytes(), like.shape(), like.dtype(), *options_.device).named(options_.name),
          view(0, {group_.size(), options_.signal_slots}, DType::UInt64, block.device())};
}

WindowMemory Allocation::memory_of(int member) const {
  return window_->mapped.empty() ? window_->service->memory_of(member).value()
                                 : window_->mapped[member];
}

void Allocation::expose_signal_pad(int member) {
  if (member == group_.rank()) own_pad_exposed_ = true;
  window_->service->expose_signal_pad(member);
}

void Allocation::call(Operation call) const {
  const RankLock::Guard guard(member_->rank()->lock(), call.kind, call.site);
  member_->require_usable_device(call);
  for (const Device& device : {call.device(), *options_.device}) {
    if (call.kind != CallKind::WaitSignal && is_capturing(Stream::current(device)))
      calls::refuse(call, "it cannot be captured into a CUDA graph; make it between two graphs");
  }
  // A view of the peer's copy tells a virtual GPU that those addresses have a new owner.
  if (is_virtual(*options_.device) && !has_slot(call.kind)) memory_of(call.peer);
  const bool direct = !window_->mapped.empty();
  if (call.kind != CallKind::WaitSignal) {
    const Stream stream = Stream::current(*options_.device);
    direct ? preceding_work_.record(stream) : stream.synchronize(call.site);
  }
  if (!direct) return call_backend(std::move(call));
  member_->call_without_backend(std::move(call),
                                [this](const Operation& made) { return try_directly(made); });
}

void Allocation::call_backend(Operation call) const {
  const Tensor own = call.in;
  const bool gets = call.kind == CallKind::Get;
  if (is_cuda(own.device())) {
    // The backend sees only the copy on the host.
    gets ? check_local_write(own, "get", call.site) : check_local_read(own, "put", call.site);
    call.in = call.out =
        gets ? Tensor::zeros(own.shape(), own.dtype()).named(own.name()) : on_host(own);
  }
  const Tensor staged = call.out;
  member_->call(std::move(call));
  if (gets) own.copy_from(staged);
}

bool Allocation::try_directly(const Operation& call) const {
  const int me = call.group->rank;
  const WindowMemory& theirs = window_->mapped[call.peer];
  if (call.kind == CallKind::WaitSignal) {
    // A peer signals before it leaves, so this must be checked before the count is read.
    const bool cannot_signal =
        call.peer == me ? !own_pad_exposed_ : window_->service->has_left(call.peer);
    const StreamScope scope(polling_stream_);
    const std::uint64_t count = window_->own.signals(call.peer, call.internal.slot);
    if (count >= call.number) return count < kAbortedSignalCount;
    if (cannot_signal) throw unsignalled_error(call);
    return false;
  }
  // The event is polled and not waited for, because an earlier kernel may spin for ever on a signal
  // from a failed peer.
  if (!preceding_work_.done()) return false;
  if (call.kind == CallKind::Put) theirs.part(call).copy_from(flat(call.in));
  if (call.kind == CallKind::Get) flat(call.out).copy_from(theirs.part(call));
  if (call.kind == CallKind::Signal) theirs.add_signal(me, call.internal.slot);
  Stream::current(*options_.device).synchronize();
  return true;
}

}  // namespace rankwise::detail
