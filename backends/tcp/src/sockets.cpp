#include "sockets.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <optional>

#include "rankwise/detail/config_support.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::tcp {
namespace {

void close_on_exec(int descriptor) { fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

}  // namespace

std::string format_endpoint(const Endpoint& endpoint) {
  return detail::format_address({endpoint.address().to_string(), endpoint.port()});
}

Acceptor listen_at(asio::io_context& io, const Endpoint& endpoint) {
  Acceptor acceptor(io);
  ErrorCode error;
  acceptor.open(endpoint.protocol(), error);
  if (error == asio::error::no_descriptors) throw boost::system::system_error(error);
  if (!error) close_on_exec(acceptor.native_handle());
  // A fixed port may linger from the last job, or be held for this one by `rankwise run`.
  if (!error && endpoint.port() != 0) acceptor.set_option(Acceptor::reuse_address(true), error);
  if (!error) acceptor.bind(endpoint, error);
  if (!error) acceptor.listen(Acceptor::max_listen_connections, error);
  if (error) {
    throw BackendError(
        fmt::format("cannot listen at {}: {}", format_endpoint(endpoint), error.message()));
  }
  return acceptor;
}

void prepare(Socket& socket) {
  close_on_exec(socket.native_handle());
  ErrorCode ignored;  // A connection that has broken already shows when it is read.
  socket.set_option(asio::ip::tcp::no_delay(true), ignored);
}

ErrorCode dial(asio::io_context& io, Socket& socket, const Endpoint& endpoint, Deadline deadline) {
  socket.close();
  const auto outcome = std::make_shared<std::optional<ErrorCode>>();
  socket.async_connect(endpoint, [outcome](const ErrorCode& error) { *outcome = error; });
  run_until(io, deadline, [&] { return outcome->has_value(); });

  ErrorCode error = outcome->value_or(asio::error::timed_out);
  if (error == asio::error::no_descriptors) throw boost::system::system_error(error);
  // With nobody listening at a local port, TCP may connect a socket to itself.
  if (!error && socket.local_endpoint(error) == endpoint) error = asio::error::connection_refused;
  if (error) {
    ErrorCode ignored;
    socket.set_option(Socket::linger(true, 0), ignored);  // Frees that port at once.
    socket.close();
  } else {
    prepare(socket);
  }
  return error;
}

bool run_until(asio::io_context& io, Deadline deadline, const std::function<bool()>& done) {
  while (!done()) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    io.restart();
    io.run_one_until(deadline);
  }
  return true;
}

}  // namespace rankwise::tcp
