// This header declares the handshake that opens every connection between the processes of a job.
// Both ends prove that they know the secret, and that they belong to the same job. An
// unauthenticated peer's bytes have a fixed size and are never parsed. The bootstrap, the
// dialers and the membership protocol use it.
//
//   server   Its preamble: "RANKWISE", version (4 bytes, little-endian), nonce (20 bytes), and a
//            SHA-256 hash of the job's id.
//   client   Its own preamble, and HMAC-SHA-256(secret, "D" + both preambles). For a server of
//            another job, it sends 32 zeros in place of that proof, and disconnects.
//   server   HMAC-SHA-256(secret, "L" + both preambles), or 32 zeros before it disconnects.
//
// The client sends its proof first, so that a client without the secret gets nothing from which to
// guess it.

#pragma once

#include <functional>
#include <string>

#include "socket/sockets.hpp"

namespace rankwise::tcp {

/// What both ends of a connection must have in common.
struct Credentials {
  std::string secret;
  std::string job;  ///< The id of the job and of its attempt.
};

struct HandshakeResult {
  enum class Kind {
    Accepted,
    OtherVersion,  ///< The other end is Rankwise, with another version of the protocol.
    OtherJob,      ///< The other end belongs to another job, or to another attempt.
    OtherSecret,   ///< The other end has this job's id, but not its secret.
    Failed,        ///< The other end is not Rankwise, or its answer did not arrive.
  };
  Kind kind;
  /// Says what went wrong, in a clause about the other end. It is empty for Accepted.
  std::string reason;

  bool accepted() const { return kind == Kind::Accepted; }
};

using HandshakeHandler = std::function<void(const HandshakeResult&)>;

/// Returns a cryptographically random token, in hexadecimal.
std::string random_token();

/// Starts the accepting side of the handshake, and later passes the result to `done`. `socket` must
/// not be moved or destroyed until then.
void server_handshake(Socket& socket, const Credentials& credentials, HandshakeHandler done);

/// Starts the connecting side in the same way. To impose a time limit, close the socket.
void client_handshake(Socket& socket, const Credentials& credentials, HandshakeHandler done);

/// Performs the connecting side of the handshake. It runs the io_context while it waits.
HandshakeResult client_handshake(asio::io_context& io, Socket& socket,
                                 const Credentials& credentials, Deadline deadline);

}  // namespace rankwise::tcp
