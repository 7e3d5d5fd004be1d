// This file implements outgoing_dial.hpp. Connecting and the handshake have time limits, so that a
// silent address does not keep the others from being tried. The answer has none, because a peer
// that has accepted the request would take a closed socket for the death of this rank.

#include "dial/outgoing_dial.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <boost/asio/read.hpp>

#include "handshake/connector.hpp"
#include "socket/failure.hpp"
#include "socket/message.hpp"
#include "socket/unix_sockets.hpp"

namespace rankwise::tcp {

OutgoingDial::OutgoingDial(asio::io_context& io, Plan plan, Dialer::Handler done)
    : plan_(std::move(plan)),
      done_(std::move(done)),
      socket_(io),
      pause_timer_(io),
      failures_(plan_.endpoints.size(), "no answer") {}

void OutgoingDial::start() {
  if (stopped_) return;
  current_.reset();
  if (plan_.unix_id == 0) return try_next_endpoint();
  const ErrorCode error = connect_unix(socket_, plan_.unix_id);
  if (error == asio::error::would_block) return pause_and_restart();
  if (error) return try_next_endpoint();
  client_handshake(socket_, plan_.credentials,
                   std::bind_front(&OutgoingDial::on_handshake, shared_from_this()));
}

void OutgoingDial::cancel() {
  cancelled_ = true;
  pause_timer_.cancel();
  end_attempt();
}

void OutgoingDial::try_next_endpoint() {
  const std::size_t next = current_ ? *current_ + 1 : 0;
  next < plan_.endpoints.size() ? try_endpoint(next) : pause_and_restart();
}

void OutgoingDial::try_endpoint(std::size_t index) {
  current_ = index;
  async_join(
      socket_, plan_.endpoints[index], plan_.credentials, plan_.timeout,
      [this, self = shared_from_this()](const ErrorCode& connect_error, HandshakeResult result) {
        if (connect_error == asio::error::no_descriptors)
          throw dial_error(plan_.rank, plan_.peer, connect_error);
        if (connect_error == asio::error::timed_out) result.reason = "no answer";
        on_handshake(result);
      });
  ErrorCode error;
  const asio::ip::address own = socket_.local_endpoint(error).address();
  if (!error && !own.is_unspecified()) plan_.own_address = own;
}

void OutgoingDial::on_handshake(const HandshakeResult& result) {
  if (cancelled_) return;
  if (result.accepted()) return send_request();
  note_failure(result.reason);
  try_next_endpoint();
}

void OutgoingDial::send_request() {
  awaits_answer_ = true;
  write_message(socket_, {{"from", plan_.rank}, {"to", plan_.peer}});
  if (!current_) {
    Descriptor file;
    if (plan_.ring_size > 0 && is_same_user(socket_))
      file = SharedSegment::create_file(plan_.ring_size);
    segment_ = SharedSegment::map(file, plan_.ring_size);
    if (!segment_) file = {};
    send_descriptor(socket_, file);
  }
  asio::async_read(socket_, asio::buffer(&answer_, sizeof(answer_)),
                   [this, self = shared_from_this()](const ErrorCode& error, std::size_t) {
                     if (cancelled_) return;
                     awaits_answer_ = false;
                     if (!error) return finish();
                     // Most likely the peer's own request is on its way, and will end this dial.
                     note_failure("it did not accept the connection");
                     pause_and_restart();
                   });
}

void OutgoingDial::finish() {
  if (answer_ == DialAnswer::SocketOnly) {
    segment_.reset();
  } else if (answer_ != DialAnswer::WithSegment || !segment_) {
    throw protocol_error(plan_.peer, "an answer that does not fit the request");
  }
  done_(plan_.peer, std::move(socket_), std::move(segment_));
}

void OutgoingDial::note_failure(const std::string& reason) {
  if (current_) failures_[*current_] = reason;
  end_attempt();
}

void OutgoingDial::end_attempt() {
  segment_.reset();
  ErrorCode ignored;
  socket_.close(ignored);
}

void OutgoingDial::pause_and_restart() {
  pause_timer_.expires_after(pause_);
  pause_ = std::min(2 * pause_, kLongestPause);
  pause_timer_.async_wait([this, self = shared_from_this()](const ErrorCode&) {
    if (!cancelled_) start();
  });
}

StalledLink OutgoingDial::stalled() const {
  if (!current_) return {.peer = plan_.peer};  // The peer is on this host, and is slow to accept.
  std::vector<std::string> attempts;
  attempts.reserve(failures_.size());
  for (std::size_t i = 0; i < failures_.size(); ++i)
    attempts.push_back(fmt::format("{}: {}", format_endpoint(plan_.endpoints[i]), failures_[i]));
  StalledLink link{.peer = plan_.peer, .attempts = fmt::format("{}", fmt::join(attempts, "; "))};
  // A host that has answered is not cut off, even if the peer's process is frozen.
  ErrorCode unconnected;
  socket_.remote_endpoint(unconnected);
  if (unconnected) {
    link.own_host = format_host(plan_.own_address);
    link.peer_host = format_host(plan_.endpoints.front().address());
  }
  return link;
}

}  // namespace rankwise::tcp
