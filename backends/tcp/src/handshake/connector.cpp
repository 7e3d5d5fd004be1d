// This file implements connector.hpp. Each attempt has a time limit of its own, so that one silent
// address does not keep a rank from trying the others.

#include "handshake/connector.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <boost/asio/steady_timer.hpp>
#include <memory>

#include "socket/close_on_fork.hpp"

namespace rankwise::tcp {
namespace {

/// The time limits of one attempt. The kernel answers a connection, but a handshake needs a process
/// that may be busy.
constexpr std::chrono::seconds kConnectLimit{2};
constexpr std::chrono::seconds kHandshakeLimit{10};

/// The state of one async_join(). Its pending operations keep it alive.
class AsyncJoin : public std::enable_shared_from_this<AsyncJoin> {
 public:
  AsyncJoin(Socket& socket, Credentials credentials, JoinHandler done)
      : socket_(socket),
        credentials_(std::move(credentials)),
        done_(std::move(done)),
        timer_(socket.get_executor()) {}

  void start(const Endpoint& endpoint, std::chrono::nanoseconds timeout) {
    close_after(kConnectLimit);
    socket_.async_connect(endpoint, [=, this, self = shared_from_this()](ErrorCode error) {
      // The socket is also closed if it could not be opened, and the error then says why.
      if (error == asio::error::operation_aborted || (!error && !socket_.is_open()))
        error = asio::error::timed_out;
      error = finish_connect(socket_, endpoint, error);
      if (error) return finish(error, {HandshakeResult::Kind::Failed, error.message()});
      limit_retransmission_delay(socket_, timeout);
      close_after(kHandshakeLimit);
      client_handshake(socket_, credentials_,
                       [this, self](const HandshakeResult& result) { finish({}, result); });
    });
    if (socket_.is_open()) close_on_fork(socket_.native_handle());
  }

 private:
  /// Closes the socket after `limit`, unless the current step has ended by then.
  void close_after(Clock::duration limit) {
    timer_.expires_after(limit);
    timer_.async_wait([this, self = shared_from_this(), step = ++step_](const ErrorCode&) {
      if (ErrorCode ignored; step == step_) socket_.close(ignored);
    });
  }

  void finish(const ErrorCode& connect_error, const HandshakeResult& result) {
    ++step_;
    timer_.cancel();
    if (!result.accepted()) reset_connection(socket_);
    done_(connect_error, result);
  }

  Socket& socket_;
  Credentials credentials_;
  JoinHandler done_;
  Timer timer_;
  int step_ = 0;  // A step's timer may have fired before it was replaced or cancelled.
};

}  // namespace

bool Connector::retry(const std::function<bool()>& attempt) {
  using namespace std::chrono_literals;
  for (auto pause = 1ms;; pause = std::min(2 * pause, kLongestPause)) {
    failures_.clear();
    if (attempt()) return true;
    asio::steady_timer timer(io_, pause);
    const auto expired = std::make_shared<bool>();
    timer.async_wait([expired](const ErrorCode&) { *expired = true; });
    run_until(io_, deadline_, [&] { return *expired; });
    // An attempt with no time left would hide the real reason behind a timeout.
    if (Clock::now() + pause >= deadline_) return false;
  }
}

bool Connector::connect(Socket& socket, const Endpoint& endpoint) {
  const ErrorCode error =
      try_connect(io_, socket, endpoint, std::min(deadline_, Clock::now() + kConnectLimit));
  if (error) note(fmt::format("{}: {}", format_endpoint(endpoint), error.message()));
  return !error;
}

HandshakeResult Connector::join(Socket& socket, const Endpoint& endpoint,
                                const Credentials& credentials) {
  if (!connect(socket, endpoint)) return {HandshakeResult::Kind::Failed, failures_.back()};
  HandshakeResult result = client_handshake(io_, socket, credentials,
                                            std::min(deadline_, Clock::now() + kHandshakeLimit));
  if (!result.accepted()) note(fmt::format("{}: {}", format_endpoint(endpoint), result.reason));
  return result;
}

std::string Connector::failures() const { return fmt::format("{}", fmt::join(failures_, "; ")); }

void async_join(Socket& socket, const Endpoint& endpoint, Credentials credentials,
                std::chrono::nanoseconds timeout, JoinHandler done) {
  std::make_shared<AsyncJoin>(socket, std::move(credentials), std::move(done))
      ->start(endpoint, timeout);
}

}  // namespace rankwise::tcp
