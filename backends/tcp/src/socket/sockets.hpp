// This header opens and configures sockets, and offers the blocking reads and writes that
// the bootstrap uses. Every socket is closed on fork and exec, or else a child process would keep a
// dead rank's connections alive. A failure that concerns no particular address is thrown as
// a boost::system::system_error.

#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "socket/asio.hpp"

namespace rankwise::tcp {

using Deadline = Clock::time_point;

/// A socket that serves both families shows an IPv4 address in IPv6's form. This returns such an
/// address in IPv4's own form, and any other unchanged.
asio::ip::address unmapped(const asio::ip::address& address);

std::string format_endpoint(const Endpoint& endpoint);
/// Returns the same text for an IPv4 address, whether an IPv4 or an IPv6 socket has it.
std::string format_host(const asio::ip::address& address);

/// Opens a listening socket. On failure, it throws a BackendError that names the endpoint.
Acceptor listen_at(asio::io_context& io, const Endpoint& endpoint);

/// Returns true if both ends of the connection are on this host.
bool is_local(const Socket& socket);

/// Sets the options that every connected socket needs, such as TCP_NODELAY and close_on_fork().
void configure_socket(Socket& socket);

/// Makes the connection recover soon after a cut that is shorter than `timeout`.
///
/// TCP doubles its pause after each lost packet, up to two minutes, so it can stay silent for as
/// long again as a cut has lasted. This caps the pause at an eighth of the timeout, or at the
/// kernel's minimum of one second. Linux has that option from 6.15 on. On any kernel, the
/// connection also stops giving up by itself, since the job's timeout may be longer than the
/// kernel's.
void limit_retransmission_delay(Socket& socket, std::chrono::nanoseconds timeout);

/// Returns true if bytes were written that the peer's host has not acknowledged. On a Unix
/// socket, that is never so.
bool has_unacknowledged_bytes(Socket& socket);

/// Takes the `error` with which a connect to `endpoint` has ended. Configures the socket if it has
/// reached a listener. Otherwise closes it, and returns why it has not.
ErrorCode finish_connect(Socket& socket, const Endpoint& endpoint, ErrorCode error);
/// Closes the socket without TIME_WAIT, which frees its local port at once.
void reset_connection(Socket& socket);

/// Makes one attempt to connect, and configures the socket if it succeeds. It runs the io_context
/// while it waits.
ErrorCode try_connect(asio::io_context& io, Socket& socket, const Endpoint& endpoint,
                      Deadline deadline);

/// Writes all the bytes. A failure is not reported here, but shows when the socket is next read.
void write_bytes(Socket& socket, std::string_view bytes);
/// Reads exactly `count` bytes, or sets `error`. It runs the io_context while it waits, and closes
/// the socket if the deadline passes.
std::string read_bytes(asio::io_context& io, Socket& socket, std::size_t count, Deadline deadline,
                       ErrorCode& error);

/// Runs the io_context until `done` holds. Returns false if the deadline comes first.
bool run_until(asio::io_context& io, Deadline deadline, const std::function<bool()>& done);

}  // namespace rankwise::tcp
