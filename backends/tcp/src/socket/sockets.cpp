// This file implements sockets.hpp. A blocking call with a deadline starts an asynchronous Asio
// operation, and runs the io_context until that completes.

#include "socket/sockets.hpp"

#include <fmt/format.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <optional>

#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/errors.hpp"
#include "socket/close_on_fork.hpp"
#include "socket/unix_sockets.hpp"

namespace rankwise::tcp {
namespace {

/// The option TCP_RTO_MAX_MS, which older system headers lack.
constexpr int kMaxRetransmissionDelayOption = 44;

void set_milliseconds(Socket& socket, int option, std::chrono::milliseconds time) {
  const auto value = static_cast<int>(time.count());
  setsockopt(socket.native_handle(), IPPROTO_TCP, option, &value, sizeof(value));
}

}  // namespace

asio::ip::address unmapped(const asio::ip::address& address) {
  if (!address.is_v6() || !address.to_v6().is_v4_mapped()) return address;
  return make_address_v4(asio::ip::v4_mapped, address.to_v6());
}

std::string format_endpoint(const Endpoint& endpoint) {
  return detail::format_address({endpoint.address().to_string(), endpoint.port()});
}

std::string format_host(const asio::ip::address& address) {
  if (!address.is_v6()) return address.to_string();
  const asio::ip::address_v6 unscoped(address.to_v6().to_bytes());
  return unmapped(unscoped).to_string();
}

Acceptor listen_at(asio::io_context& io, const Endpoint& endpoint) {
  Acceptor acceptor(io);
  ErrorCode error;
  acceptor.open(endpoint.protocol(), error);
  if (error == asio::error::no_descriptors) throw boost::system::system_error(error);
  if (!error) close_on_fork(acceptor.native_handle());
  // A fixed port may still be in TIME_WAIT from the last job, or `rankwise run` may have reserved
  // it for this one.
  if (!error && endpoint.port() != 0) acceptor.set_option(Acceptor::reuse_address(true), error);
  if (!error && endpoint.address().is_v6()) acceptor.set_option(asio::ip::v6_only(false), error);
  if (!error) acceptor.bind(endpoint, error);
  if (!error) acceptor.listen(Acceptor::max_listen_connections, error);
  if (error) {
    throw BackendError(
        fmt::format("cannot listen at {}: {}", format_endpoint(endpoint), error.message()));
  }
  return acceptor;
}

bool is_local(const Socket& socket) {
  ErrorCode ignored;
  const asio::ip::address theirs = socket.remote_endpoint(ignored).address();
  return theirs == socket.local_endpoint(ignored).address() || unmapped(theirs).is_loopback();
}

void configure_socket(Socket& socket) {
  close_on_fork(socket.native_handle());
  if (is_unix(socket)) return;
  ErrorCode ignored;
  // Errors are ignored, because a connection that has already broken shows when it is read.
  socket.set_option(asio::ip::tcp::no_delay(true), ignored);
  // Loopback has no congestion, but a default algorithm such as BBR would pace it all the same.
  if (is_local(socket)) {
    constexpr std::string_view kAlgorithm = "reno";
    setsockopt(socket.native_handle(), IPPROTO_TCP, TCP_CONGESTION, kAlgorithm.data(),
               kAlgorithm.size());
  }
}

// The kernel also gives up after 15 unanswered window probes, which the same cap spaces. A cap of
// much less than an eighth would make that happen before the timeout.
void limit_retransmission_delay(Socket& socket, std::chrono::nanoseconds timeout) {
  using namespace std::chrono;
  set_milliseconds(socket, kMaxRetransmissionDelayOption,
                   std::clamp<milliseconds>(ceil<milliseconds>(timeout / 8), 1s, 120s));
  set_milliseconds(socket, TCP_USER_TIMEOUT, days(20));
}

bool has_unacknowledged_bytes(Socket& socket) {
  int bytes = 0;
  return ioctl(socket.native_handle(), SIOCOUTQ, &bytes) == 0 && bytes > 0 && !is_unix(socket);
}

ErrorCode finish_connect(Socket& socket, const Endpoint& endpoint, ErrorCode error) {
  // When nothing listens at a local port, TCP may connect a socket to itself.
  if (!error && socket.local_endpoint(error) == endpoint) error = asio::error::connection_refused;
  error ? reset_connection(socket) : configure_socket(socket);
  return error;
}

void reset_connection(Socket& socket) {
  ErrorCode ignored;
  socket.set_option(Socket::linger(true, 0), ignored);
  socket.close(ignored);
}

ErrorCode try_connect(asio::io_context& io, Socket& socket, const Endpoint& endpoint,
                      Deadline deadline) {
  socket.close();
  const auto result = std::make_shared<std::optional<ErrorCode>>();
  socket.async_connect(endpoint, [result](const ErrorCode& error) { *result = error; });
  run_until(io, deadline, [&] { return result->has_value(); });

  const ErrorCode error = result->value_or(asio::error::timed_out);
  if (error == asio::error::no_descriptors) throw boost::system::system_error(error);
  return finish_connect(socket, endpoint, error);
}

void write_bytes(Socket& socket, std::string_view bytes) {
  ErrorCode ignored;
  asio::write(socket, asio::buffer(bytes), ignored);
}

std::string read_bytes(asio::io_context& io, Socket& socket, std::size_t count, Deadline deadline,
                       ErrorCode& error) {
  struct ReadState {
    std::string bytes;
    std::optional<ErrorCode> result;
  };
  const auto state = std::make_shared<ReadState>(ReadState{std::string(count, '\0')});
  asio::async_read(socket, asio::buffer(state->bytes),
                   [state](const ErrorCode& result, std::size_t) { state->result = result; });
  const auto done = [&] { return state->result.has_value(); };
  if (run_until(io, deadline, done)) {
    error = *state->result;
  } else {
    socket.close();
    run_until(io, Deadline::max(), done);  // The pending read still refers to the socket.
    error = asio::error::timed_out;
  }
  return state->bytes;
}

bool run_until(asio::io_context& io, Deadline deadline, const std::function<bool()>& done) {
  while (!done()) {
    const Clock::duration remaining = deadline - Clock::now();
    if (remaining <= Clock::duration::zero()) return false;
    io.restart();
    io.run_one_for(std::min(remaining, Clock::kTick));
  }
  return true;
}

}  // namespace rankwise::tcp
