// This file implements handshake_acceptor.hpp. It also drops the oldest pending client when the
// process runs out of file descriptors.

#include "handshake/handshake_acceptor.hpp"

#include <fmt/format.h>

namespace rankwise::tcp {
namespace {

/// Room for connections that come from outside the job, such as port scans and health checks.
constexpr std::size_t kExtraPendingClients = 64;

}  // namespace

HandshakeAcceptor::HandshakeAcceptor(Acceptor& acceptor, Credentials credentials, int expected,
                                     Handler handler)
    : acceptor_(acceptor),
      credentials_(std::move(credentials)),
      max_pending_(expected + kExtraPendingClients),
      handler_(std::move(handler)) {
  await_client();
}

HandshakeAcceptor::~HandshakeAcceptor() {
  *open_ = false;
  ErrorCode ignored;
  acceptor_.close(ignored);
  for (const Client& client : pending_) client->close(ignored);
}

// A process without a free descriptor fails to accept even if no client has come, so this waits for
// one.
void HandshakeAcceptor::await_client() {
  acceptor_.async_wait(Acceptor::wait_read, [this, open = open_](const ErrorCode&) {
    if (*open) accept();
  });
}

void HandshakeAcceptor::accept() {
  acceptor_.async_accept([this, open = open_](const ErrorCode& error, Socket socket) {
    if (!*open) return;
    const bool full = error == asio::error::no_descriptors || pending_.size() >= max_pending_;
    if (error && (!full || pending_.empty()))
      throw boost::system::system_error(error, "cannot accept a connection");
    if (full) drop(pending_.front());
    if (!error) {
      configure_socket(socket);
      authenticate(pending_.emplace_back(std::make_shared<Socket>(std::move(socket))));
    }
    await_client();
  });
}

void HandshakeAcceptor::authenticate(const Client& client) {
  server_handshake(
      *client, credentials_, [this, client, open = open_](const HandshakeResult& result) {
        if (!*open) return;
        if (result.accepted()) return read_first_message(client);
        if (result.kind != HandshakeResult::Kind::Failed)
          last_refusal_ = fmt::format("a process was refused because {}", result.reason);
        drop(client);
      });
}

void HandshakeAcceptor::read_first_message(const Client& client) {
  read_message(
      *client, [this, client, open = open_](const ErrorCode& error, const Json& first_message) {
        if (!*open) return;
        try {
          if (!error && client->is_open()) handler_(first_message, *client);
        } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch): it is dropped below.
        }
        drop(client);
      });
}

// `client` is passed by value, because the list may hold the last copy.
void HandshakeAcceptor::drop(Client client) {  // NOLINT(performance-unnecessary-value-param)
  ErrorCode ignored;
  client->close(ignored);
  pending_.remove(client);
}

}  // namespace rankwise::tcp
