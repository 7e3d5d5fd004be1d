// This file implements link.hpp. It checks each header from the peer against the link's own state
// before it allocates or writes any memory for the frame.

#include "data/link.hpp"

#include <algorithm>

#include "rankwise/detail/diagnosis/hang_analysis.hpp"
#include "socket/failure.hpp"

namespace rankwise::tcp {
namespace {

/// A header comes from the network, so its kind may hold any value.
bool is_known(FrameKind kind) {
  switch (kind) {
    case FrameKind::Eager:
    case FrameKind::Offer:
    case FrameKind::Accept:
    case FrameKind::Data:
    case FrameKind::Goodbye:
      return true;
  }
  return false;
}

/// The link keeps this many Arrivals for reuse. Their buffers take no more than its credit limit.
constexpr std::size_t kSpareArrivals = 8;

/// Records for the trace that the transfer has been matched with the peer's.
void record_match_time(const Transfer& transfer) {
  if (transfer.times != nullptr)
    transfer.times->started = std::chrono::steady_clock::now().time_since_epoch();
}

[[gnu::noinline]] void compare_signatures(std::string_view sent, const Transfer& receive) {
  check_envelope(sent, operation_of(receive));
}

/// Returns the credit that an Eager frame uses. The header and envelope count too, so that the
/// number of buffered empty sends is also bounded.
std::uint64_t credit_cost(const Header& header) {
  return sizeof(Header) + header.envelope_bytes + header.bytes;
}

}  // namespace

Link::Channel& Link::channel(std::uint64_t number) {
  const auto found = channels_.find(number);
  return found != channels_.end() ? found->second : add_channel(number);
}

[[gnu::noinline]] Link::Channel& Link::add_channel(std::uint64_t number) {
  // Idle channels are erased only when the map has doubled, which keeps the cost for each constant.
  if (channels_.size() > 2 * channels_after_sweep_ + 16) {
    std::erase_if(channels_, [](const auto& entry) {
      return entry.second.posted.empty() && entry.second.unexpected.empty();
    });
    channels_after_sweep_ = channels_.size();
  }
  return channels_[number];
}

bool Link::has_unexpected(std::uint64_t channel) const {
  const auto found = channels_.find(channel);
  return found != channels_.end() && !found->second.unexpected.empty();
}

void Link::post(Transfer& transfer) {
  if (transfer.sends) {
    post_send(transfer);
  } else {
    Channel& own = channel(transfer.channel);
    own.posted.push(transfer);
    ++awaiting_;
    if (!own.unexpected.empty()) match(own);
  }
  if (received_goodbye_) check_goodbyes();
}

void Link::post_send(Transfer& send) {
  Outgoing& outgoing = enqueue(FrameKind::Eager);
  Frame& frame = outgoing.frame;
  frame.header.envelope_bytes = static_cast<std::uint32_t>(send.envelope.size());
  frame.header.channel = send.channel;
  frame.header.bytes = send.data.size();
  frame.envelope = send.envelope;
  if (credit_cost(frame.header) > credit_ || received_goodbye_) return offer(send);
  credit_ -= credit_cost(frame.header);
  frame.data = send.data;
  outgoing.completes = &send;
}

/// Turns the send's frame, which is the last in the queue, into an Offer.
[[gnu::noinline]] void Link::offer(Transfer& send) {
  Header& header = send_queue_.back().frame.header;
  header.kind = FrameKind::Offer;
  header.offer = ++last_offer_;
  offered_.emplace(last_offer_, &send);
  ++awaiting_;
}

void Link::send_goodbye() {
  sent_goodbye_ = true;
  check_goodbyes();
  enqueue(FrameKind::Goodbye);
}

// Credit is returned with whichever frame goes out next. A sender that runs out of credit makes an
// offer, so the credit comes back with the Accept at the latest.
Link::Outgoing& Link::enqueue(FrameKind kind) {
  ++queued_;
  unreturned_ -= consumed_;
  return send_queue_.emplace_back(kind, std::exchange(consumed_, 0));
}

void Link::pop_frame() {
  if (Transfer* send = send_queue_[first_frame_++].completes) done_.push(*send);
  // The written frames are erased once they outnumber the others, which takes constant time for
  // each.
  if (--queued_ == 0) {
    send_queue_.clear();
    first_frame_ = 0;
  } else if (queued_ < first_frame_) {
    send_queue_.erase(send_queue_.begin(),
                      send_queue_.end() - static_cast<std::ptrdiff_t>(queued_));
    first_frame_ = 0;
  }
}

std::span<std::byte> Link::begin_frame(const Header& header, std::string_view envelope) {
  require(is_known(header.kind) && !received_goodbye_, "an unexpected frame");
  require(header.credit <= credit_limit_ - credit_, "credit that it did not owe");
  credit_ += header.credit;
  if (header.kind != FrameKind::Eager) return begin_other_frame(header, envelope);

  require(header.bytes <= credit_limit_ && credit_cost(header) <= credit_limit_ - unreturned_,
          "more than its window");
  unreturned_ += credit_cost(header);
  Channel& own = channel(header.channel);
  if (own.posted.empty()) return begin_other_frame(header, envelope);
  active_receive_ = &take_receive(own, header, envelope);
  active_credit_ = credit_cost(header);
  return active_receive_->data;
}

[[gnu::noinline]] std::span<std::byte> Link::begin_other_frame(const Header& header,
                                                               std::string_view envelope) {
  if (header.kind == FrameKind::Data) {
    const auto receive = accepted_.find(header.offer);
    require(receive != accepted_.end() && header.bytes == receive->second->data.size(),
            "data that was not accepted");
    active_receive_ = receive->second;
    active_credit_ = 0;
    accepted_.erase(receive);
    return active_receive_->data;
  }
  arriving_.header = header;
  arriving_.envelope = envelope;
  arriving_.buffer.resize(header.kind == FrameKind::Eager ? header.bytes : 0);
  return arriving_.buffer;
}

void Link::end_frame() {
  if (active_receive_ == nullptr) return end_other_frame();
  consumed_ += active_credit_;
  --awaiting_;
  done_.push(*std::exchange(active_receive_, nullptr));
}

[[gnu::noinline]] void Link::end_other_frame() {
  if (arriving_.header.kind == FrameKind::Accept) {
    handle_accept(arriving_.header.offer);
  } else if (arriving_.header.kind == FrameKind::Goodbye) {
    received_goodbye_ = true;
  } else {
    Channel& own = channel(arriving_.header.channel);
    if (spare_arrivals_.empty()) spare_arrivals_.emplace_back();
    own.unexpected.splice(own.unexpected.end(), spare_arrivals_, spare_arrivals_.begin());
    std::swap(own.unexpected.back(), arriving_);
    if (!own.posted.empty()) match(own);
  }
  check_goodbyes();
}

Transfer& Link::take_receive(Channel& channel, const Header& header, std::string_view envelope) {
  const Transfer& receive = channel.posted.front();
  if (!detail::agree_bytewise(envelope, receive.envelope)) compare_signatures(envelope, receive);
  require(header.bytes == receive.data.size(), "a size that its envelope denies");
  record_match_time(receive);
  return channel.posted.pop();
}

[[gnu::noinline]] void Link::match(Channel& channel) {
  Arrival& arrival = channel.unexpected.front();
  const Header& header = arrival.header;
  require(header.kind == FrameKind::Eager || !accepted_.contains(header.offer), "one offer twice");
  Transfer& receive = take_receive(channel, header, arrival.envelope);
  if (header.kind == FrameKind::Eager) {
    copy_bytes(arrival.buffer, receive.data.data());
    consumed_ += credit_cost(header);
    --awaiting_;
    done_.push(receive);
  } else {
    accepted_.emplace(header.offer, &receive);
    enqueue(FrameKind::Accept).frame.header.offer = header.offer;
  }
  if (spare_arrivals_.size() < kSpareArrivals &&
      arrival.buffer.capacity() <= credit_limit_ / kSpareArrivals) {
    spare_arrivals_.splice(spare_arrivals_.begin(), channel.unexpected, channel.unexpected.begin());
  } else {
    channel.unexpected.pop_front();
  }
}

void Link::handle_accept(std::uint64_t offer) {
  const auto node = offered_.extract(offer);
  require(!node.empty(), "an answer to no offer");
  Transfer& send = *node.mapped();
  --awaiting_;
  record_match_time(send);
  Outgoing& outgoing = enqueue(FrameKind::Data);
  outgoing.frame.header.bytes = send.data.size();
  outgoing.frame.header.offer = offer;
  outgoing.frame.data = send.data;
  outgoing.completes = &send;
}

[[gnu::noinline]] void Link::check_goodbyes() const {
  if (!sent_goodbye_ && !received_goodbye_) return;
  const auto deadlock_error = [](std::string_view envelope, int finished) {
    const detail::Signature call = detail::decode_envelope(envelope);
    const detail::OpenCall open{.call = call, .awaited = true, .held_by = std::vector{finished}};
    return detail::find_deadlock({{call.rank, {.calls = {open}}}, {finished, {.finished = true}}})
        .value();
  };
  for (const auto& [number, channel] : channels_) {
    if (received_goodbye_ && !channel.posted.empty())
      throw deadlock_error(channel.posted.front().envelope, peer_);
    if (sent_goodbye_ && !channel.unexpected.empty())
      throw deadlock_error(channel.unexpected.front().envelope, rank_);
  }
  if (received_goodbye_ && !offered_.empty())
    throw deadlock_error(offered_.begin()->second->envelope, peer_);
}

[[gnu::noinline]] void Link::throw_protocol_error(std::string_view what_it_sent) const {
  throw protocol_error(peer_, what_it_sent);
}

void Link::drain(TransferQueue& aborted) {
  for (auto& [number, channel] : channels_) {
    while (!channel.posted.empty()) aborted.push(channel.posted.pop());
  }
  for (auto* transfers : {&offered_, &accepted_}) {
    for (const auto& [offer, transfer] : *transfers) aborted.push(*transfer);
    transfers->clear();
  }
  for (const Outgoing& outgoing : std::span(send_queue_).last(queued_)) {
    if (outgoing.completes != nullptr) aborted.push(*outgoing.completes);
  }
  send_queue_.clear();
  first_frame_ = queued_ = 0;
  if (active_receive_ != nullptr) aborted.push(*std::exchange(active_receive_, nullptr));
  awaiting_ = 0;
}

}  // namespace rankwise::tcp
