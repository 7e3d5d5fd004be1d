// This file implements member_connection.hpp. Nothing is ever sent back on the connection, so its
// one pending read only shows when it ends.

#include "membership/member_connection.hpp"

#include <fmt/format.h>

#include "handshake/connector.hpp"

namespace rankwise::tcp {
namespace {

/// While a dial lasts, only this many of the latest messages are kept.
constexpr std::size_t kMostWaitingMessages = 4;

}  // namespace

void MemberConnection::send(Json message) {
  if (connection_) return connection_->send(message);
  waiting_.push_back(std::move(message));
  if (waiting_.size() == 1) dial();
  if (waiting_.size() > kMostWaitingMessages) waiting_.pop_front();
}

void MemberConnection::dial() {
  const std::vector<Endpoint> endpoints = target_.endpoints();
  untried_.assign(endpoints.begin(), endpoints.end());
  failure_ = untried_.empty()
                 ? DialFailure{.refused = false, .reasons = "its name does not resolve"}
                 : DialFailure();
  try_next_endpoint();
}

void MemberConnection::try_next_endpoint() {
  if (untried_.empty()) return target_.on_failure(failure_) ? dial() : waiting_.clear();
  async_join(socket_, untried_.front(), target_.credentials, target_.timeout,
             std::bind_front(&MemberConnection::on_joined, this));
}

void MemberConnection::on_joined(const ErrorCode& connect_error, const HandshakeResult& result) {
  using enum HandshakeResult::Kind;
  if (!result.accepted()) {
    failure_.refused &= connect_error == asio::error::connection_refused || result.kind == OtherJob;
    failure_.incompatible |= result.kind == OtherSecret || result.kind == OtherVersion;
    failure_.reasons += fmt::format("{}{}: {}", failure_.reasons.empty() ? "" : "; ",
                                    format_endpoint(untried_.front()), result.reason);
    untried_.pop_front();
    return try_next_endpoint();
  }
  connection_ = std::make_shared<MessageSocket>(
      std::move(socket_), [this](const ErrorCode& error, const Json& /*message*/) {
        if (error) close_later(std::exchange(connection_, nullptr));
      });
  for (const Json& message : std::exchange(waiting_, {})) connection_->send(message);
}

}  // namespace rankwise::tcp
