// Implements WindowServer. The underlying transfers take only host memory, so the data of a window
// on a GPU passes through a host buffer.

#include "backend/window_server.hpp"

#include <fmt/format.h>

#include <cstring>
#include <utility>

#include "diagnosis/call_table.hpp"
#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/diagnosis/hang_analysis.hpp"
#include "rankwise/detail/operation/channels.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {
namespace {

Request::Callback callback_that_completes(std::shared_ptr<Request> request) {
  return [request = std::move(request)](std::exception_ptr error) {
    request->complete(std::move(error));
  };
}

}  // namespace

/// The state of serving one peer.
struct WindowServer::PeerState {
  explicit PeerState(int member) : peer(member) {}

  int peer;
  Header header{};
  bool has_header = false;
  // The host buffer of a put whose data has yet to be copied to the GPU.
  std::optional<Tensor> staged_put;
  std::exception_ptr error;
  // A request may finish before its submit() returns, even on another thread. The submitter and the
  // callback each set this flag, and the later of the two continues.
  std::atomic<bool> other_side_done = false;
};

WindowServer::WindowServer(CommunicationPrimitive& transfers, WindowMemory own, Group group,
                           CallSite site)
    : transfers_(transfers),
      own_(std::move(own)),
      group_(std::make_shared<const Group>(std::move(group))),
      site_(std::move(site)),
      all_left_({transfer(CallKind::Recv, {}, 0)}, /*blocking=*/true),
      remaining_(group_->size()) {}

Operation WindowServer::transfer(CallKind kind, const Tensor& data, int peer, bool reply) const {
  return {.kind = kind,
          .group = group_,
          .in = data,
          .out = data,
          .peer = peer,
          .site = site_,
          .channel = reply ? collective_channel(*group_) : transfer_channel(*group_),
          .internal = {.host_only = true}};
}

Operation WindowServer::send_header(Header header, int peer) const {
  const Tensor bytes = Tensor::zeros({sizeof(header)}, DType::UInt8);
  std::memcpy(bytes.data(), &header, sizeof(header));
  return transfer(CallKind::Send, bytes, peer);
}

void WindowServer::start(const std::shared_ptr<Request>& request) {
  const Operation& call = request->operations().front();
  if (call.kind == CallKind::WaitSignal)
    return update_and_check_wait([&] { pending_wait_ = request; });
  if (call.peer == group_->rank) return start_on_own_memory(*request);
  if (call.kind == CallKind::Get) return start_get(request);

  const bool puts = call.kind == CallKind::Put;
  std::vector sends{send_header({puts ? Header::Put : Header::Signal, call.internal.offset,
                                 call.in.numel(), call.internal.slot},
                                call.peer)};
  if (puts) sends.push_back(transfer(CallKind::Send, flat(call.in), call.peer));
  transfers_.submit(
      std::make_shared<Request>(std::move(sends), true, callback_that_completes(request)));
}

void WindowServer::start_on_own_memory(Request& request) {
  const Operation& call = request.operations().front();
  if (call.kind == CallKind::Put) own_.part(call).copy_from(flat(call.in));
  if (call.kind == CallKind::Get) flat(call.out).copy_from(own_.part(call));
  if (call.kind == CallKind::Signal)
    update_and_check_wait([&] { ++signals_[{call.peer, call.internal.slot}]; });
  request.complete();
}

void WindowServer::start_get(const std::shared_ptr<Request>& request) {
  const Operation& call = request->operations().front();
  const Tensor succeeded = Tensor::full({}, false);
  const auto finish = [request, succeeded, &call](std::exception_ptr error) {
    if (!error && !succeeded.values<bool>().front()) {
      const int owner = call.group->global_rank(call.peer);
      error = std::make_exception_ptr(BackendError(
          fmt::format("rank {} cannot read its GPU's memory for {}", owner, describe(*request)),
          {owner}));
    }
    request->complete(std::move(error));
  };
  transfers_.submit(std::make_shared<Request>(
      std::vector{transfer(CallKind::Recv, flat(call.out), call.peer, /*reply=*/true),
                  transfer(CallKind::Recv, succeeded, call.peer, /*reply=*/true),
                  send_header({Header::Get, call.internal.offset, call.out.numel()}, call.peer)},
      true, finish));
}

void WindowServer::expose_signal_pad(int member) {
  if (member == group_->rank) pad_exposed_ = true;
}

void WindowServer::release_kernels() {
  if (pad_exposed_.exchange(false))
    copy_with_gpu(own_.pad, Tensor::full(own_.pad.shape(), kAbortedSignalCount));
}

void WindowServer::leave() {
  if (std::exchange(left_, true)) return;
  // If all peers have left, no posted receive remains to notice the failure.
  if (transfers_.failure()) release_kernels();
  std::vector<Operation> headers;
  for (int peer = 0; peer < group_->size(); ++peer) {
    if (peer != group_->rank) headers.push_back(send_header({Header::Leave}, peer));
  }
  if (headers.empty()) return count_down();
  transfers_.submit(std::make_shared<Request>(
      std::move(headers), false,
      [self = shared_from_this()](const std::exception_ptr&) { self->count_down(); }));
}

bool WindowServer::has_left(int member) const {
  const std::scoped_lock lock(mutex_);
  return left_members_.contains(member);
}

void WindowServer::count_down() {
  if (--remaining_ == 0) all_left_.complete();
}

void WindowServer::listen() {
  for (int peer = 0; peer < group_->size(); ++peer) {
    if (peer != group_->rank) serve(std::make_shared<PeerState>(peer));
  }
}

void WindowServer::serve(const std::shared_ptr<PeerState>& state) {
  do {
    std::vector<Operation> next = next_transfers(*state);
    if (next.empty()) return count_down();
    state->other_side_done = false;
    transfers_.submit(std::make_shared<Request>(
        std::move(next), false, [self = shared_from_this(), state](std::exception_ptr error) {
          state->error = std::move(error);
          if (state->other_side_done.exchange(true)) self->serve(state);
        }));
  } while (state->other_side_done.exchange(true));
}

std::vector<Operation> WindowServer::next_transfers(PeerState& state) {
  try {
    if (state.error) std::rethrow_exception(state.error);
    if (std::exchange(state.has_header, false)) {
      std::vector<Operation> transfers = handle_header(state);
      if (!transfers.empty() || state.header.kind == Header::Leave) return transfers;
    }
    if (const std::optional<Tensor> data = std::exchange(state.staged_put, std::nullopt))
      copy_with_gpu(own_.part(state.header.offset, state.header.count), *data);
  } catch (...) {
    record_error(std::current_exception());
    release_kernels();
    return {};
  }
  state.has_header = true;
  const Tensor header = Tensor::wrap(&state.header, {sizeof(Header)}, DType::UInt8, Device::cpu());
  return {transfer(CallKind::Recv, header, state.peer)};
}

std::vector<Operation> WindowServer::handle_header(PeerState& state) {
  const Header& header = state.header;
  if (header.kind == Header::Signal)
    update_and_check_wait([&] { ++signals_[{state.peer, header.slot}]; });
  if (header.kind == Header::Leave)
    update_and_check_wait([&] { left_members_.insert(state.peer); });
  if (header.kind != Header::Put && header.kind != Header::Get) return {};

  // The peer's tensor may have another name than the window, so this end has none.
  const Tensor part = own_.part(header.offset, header.count).named("");
  const bool on_gpu = is_cuda(part.device());
  const Tensor data = on_gpu ? Tensor::zeros(part.shape(), part.dtype()) : part;
  if (header.kind == Header::Put) {
    if (on_gpu) state.staged_put = data;
    return {transfer(CallKind::Recv, data, state.peer)};
  }
  const bool succeeded = !on_gpu || copy_with_gpu(data, part);
  return {transfer(CallKind::Send, data, state.peer, /*reply=*/true),
          transfer(CallKind::Send, Tensor::full({}, succeeded), state.peer, /*reply=*/true)};
}

// A callback cannot end the world. So the server goes on after a failed copy, and the error reaches
// the call that relies on the data: the peer's get, or this member's next wait.
bool WindowServer::copy_with_gpu(const Tensor& to, const Tensor& from) {
  try {
    const StreamScope scope(Stream::create(own_.data.device()));
    to.copy_from(from);
    return true;
  } catch (const BackendError& error) {
    const int rank = group_->global_rank();
    record_error(std::make_exception_ptr(
        BackendError(fmt::format("rank {} cannot serve the symmetric memory from {}: {}", rank,
                                 location_of(site_), error.what()),
                     {rank})));
    return false;
  }
}

void WindowServer::record_error(const std::exception_ptr& error) {
  update_and_check_wait([&] {
    if (!error_) error_ = error;
  });
}

template <class Change>
void WindowServer::update_and_check_wait(Change change) {
  std::unique_lock lock(mutex_);
  change();
  if (!pending_wait_) return;
  const Operation& call = pending_wait_->operations().front();
  std::exception_ptr error = error_;
  if (!error && signals_[{call.peer, call.internal.slot}] < call.number) {
    if (call.peer != group_->rank && !left_members_.contains(call.peer)) return;
    error = std::make_exception_ptr(unsignalled_error(call));
  }
  const std::shared_ptr<Request> wait = std::exchange(pending_wait_, nullptr);
  lock.unlock();
  wait->complete(std::move(error));
}

}  // namespace rankwise::detail
