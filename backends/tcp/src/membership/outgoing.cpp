// This file implements outgoing.hpp. Nothing is ever sent back on the connection, so its one
// pending read only shows when it ends.

#include "membership/outgoing.hpp"

#include <fmt/format.h>

#include "handshake/connector.hpp"
#include "socket/close_on_fork.hpp"

namespace rankwise::tcp {
namespace {

/// While a dial lasts, only this many of the latest messages are kept.
constexpr std::size_t kMostWaitingMessages = 4;

}  // namespace

void Outgoing::send(Json message) {
  if (connection_) return connection_->send(message);
  waiting_.push_back(std::move(message));
  if (waiting_.size() == 1) dial();
  if (waiting_.size() > kMostWaitingMessages) waiting_.pop_front();
}

void Outgoing::dial() {
  const std::vector<Endpoint> endpoints = target_.endpoints();
  untried_.assign(endpoints.begin(), endpoints.end());
  failure_ = untried_.empty()
                 ? DialFailure{.refused = false, .reasons = "its name does not resolve"}
                 : DialFailure();
  try_next_endpoint();
}

void Outgoing::try_next_endpoint() {
  if (untried_.empty()) {
    step_.reset();
    if (target_.on_failure(failure_)) return dial();
    return waiting_.clear();
  }
  limit_step(kConnectLimit);
  socket_.async_connect(untried_.front(), [this](const ErrorCode& error) { on_connected(error); });
  // A child that is forked meanwhile must not keep the socket.
  if (socket_.is_open()) close_on_fork(socket_.native_handle());
}

void Outgoing::on_connected(ErrorCode error) {
  if (error == asio::error::operation_aborted) error = asio::error::timed_out;
  // When nothing listens at a local port, TCP may connect a socket to itself.
  if (!error && socket_.local_endpoint(error) == untried_.front())
    error = asio::error::connection_refused;
  if (error) return skip_endpoint(error == asio::error::connection_refused, error.message());
  configure_socket(socket_);
  limit_step(kHandshakeLimit);
  client_handshake(socket_, target_.credentials,
                   [this](const HandshakeResult& result) { on_handshake(result); });
}

void Outgoing::on_handshake(const HandshakeResult& result) {
  using enum HandshakeResult::Kind;
  if (!result.accepted() || !socket_.is_open()) {
    failure_.incompatible |= result.kind == OtherSecret || result.kind == OtherVersion;
    return skip_endpoint(result.kind == OtherJob, result.reason);
  }
  step_.reset();
  limit_retransmission_delay(socket_, target_.timeout);
  connection_ = std::make_shared<MessageSocket>(
      std::move(socket_), [this](const ErrorCode& error, const Json& /*message*/) {
        if (error) close_later(std::exchange(connection_, nullptr));
      });
  for (const Json& message : std::exchange(waiting_, {})) connection_->send(message);
}

void Outgoing::skip_endpoint(bool refused, const std::string& reason) {
  ErrorCode ignored;
  socket_.set_option(Socket::linger(true, 0), ignored);  // This frees the local port at once.
  socket_.close(ignored);
  failure_.refused &= refused;
  failure_.reasons += fmt::format("{}{}: {}", failure_.reasons.empty() ? "" : "; ",
                                  format_endpoint(untried_.front()), reason);
  untried_.pop_front();
  try_next_endpoint();
}

void Outgoing::limit_step(std::chrono::nanoseconds limit) {
  time_limit_.expires_after(limit);
  step_ = std::make_shared<bool>();
  time_limit_.async_wait([this, step = std::weak_ptr(step_)](const ErrorCode& /*error*/) {
    if (ErrorCode ignored; !step.expired()) socket_.close(ignored);
  });
}

}  // namespace rankwise::tcp
