// This file implements handshake.hpp. Both sides are asynchronous, and the blocking client runs the
// io_context.

#include "handshake/handshake.hpp"

#include <fmt/format.h>
#include <openssl/crypto.h>

#include <boost/algorithm/hex.hpp>
#include <boost/asio/read.hpp>
#include <cstring>
#include <memory>
#include <optional>

#include "handshake/crypto.hpp"

namespace rankwise::tcp {
namespace {

constexpr std::string_view kMagic = "RANKWISE";
constexpr std::uint32_t kVersion = 4;
constexpr std::size_t kNonceBytes = 20;
constexpr std::size_t kProofBytes = kSha256Bytes;
/// Every version of the protocol sends at least this much of a preamble.
constexpr std::size_t kGreetingBytes = kMagic.size() + sizeof(kVersion) + kNonceBytes;
constexpr std::size_t kPreambleBytes = kGreetingBytes + kSha256Bytes;

std::string preamble(const std::string& job) {
  return std::string(kMagic).append(reinterpret_cast<const char*>(&kVersion), sizeof(kVersion)) +
         random_bytes(kNonceBytes) + sha256(job);
}

std::uint32_t version_of(std::string_view preamble) {
  std::uint32_t version = 0;
  std::memcpy(&version, preamble.substr(kMagic.size()).data(), sizeof(version));
  return version;
}

std::string proof(const std::string& key, char role, const std::string& preambles) {
  return hmac_sha256(key, role + preambles);
}

/// Compares in constant time, so that the timing reveals nothing about the expected proof.
bool same_proof(std::string_view a, std::string_view b) {
  return CRYPTO_memcmp(a.data(), b.data(), kProofBytes) == 0;
}

/// Returns the refusal for a greeting that is not of this protocol and version.
std::optional<HandshakeResult> check_greeting(std::string_view theirs) {
  using enum HandshakeResult::Kind;
  if (!theirs.starts_with(kMagic))
    return HandshakeResult{Failed, "what answers there is not Rankwise"};
  if (version_of(theirs) == kVersion) return std::nullopt;
  return HandshakeResult{
      OtherVersion, fmt::format("it speaks version {} of the protocol, and this rank version {}",
                                version_of(theirs), kVersion)};
}

bool same_job(std::string_view own, std::string_view theirs) {
  return own.substr(kGreetingBytes) == theirs.substr(kGreetingBytes);
}

HandshakeResult other_job() {
  return {HandshakeResult::Kind::OtherJob, "it belongs to another job, or to another attempt"};
}

HandshakeResult check_proof(std::string_view theirs, std::string_view expected) {
  if (same_proof(theirs, expected)) return {HandshakeResult::Kind::Accepted, ""};
  return {HandshakeResult::Kind::OtherSecret,
          "it has another RANKWISE_SECRET, or without that variable another "
          "~/.config/rankwise/secret; if the hosts do not share a home folder, set RANKWISE_SECRET "
          "to the same long random text on all ranks"};
}

HandshakeResult broken_handshake(const ErrorCode& error) {
  return {HandshakeResult::Kind::Failed, "the handshake broke off: " + error.message()};
}

/// Checks a client's preamble and proof, and sends the server's proof if they are right.
HandshakeResult answer_client(Socket& socket, const std::string& secret, const std::string& own,
                              const std::string& reply) {
  if (std::optional<HandshakeResult> refusal = check_greeting(reply)) return *refusal;
  const std::string theirs = reply.substr(0, kPreambleBytes);
  if (!same_job(own, theirs)) return other_job();
  HandshakeResult result =
      check_proof(reply.substr(kPreambleBytes), proof(secret, 'D', own + theirs));
  write_bytes(socket, result.accepted() ? proof(secret, 'L', own + theirs)
                                        : std::string(kProofBytes, '\0'));
  return result;
}

/// The connecting side of one handshake. Its pending read keeps it alive.
class ClientHandshake : public std::enable_shared_from_this<ClientHandshake> {
 public:
  ClientHandshake(Socket& socket, Credentials credentials, HandshakeHandler done)
      : socket_(socket), credentials_(std::move(credentials)), done_(std::move(done)) {}

  void start() { read(kGreetingBytes, &ClientHandshake::check_version); }

 private:
  /// Appends `count` bytes to `received_`, and then runs `next`.
  void read(std::size_t count, void (ClientHandshake::*next)()) {
    const std::size_t before = received_.size();
    received_.resize(before + count);
    asio::async_read(
        socket_, asio::buffer(received_) + before,
        [this, self = shared_from_this(), next, before](const ErrorCode& result, std::size_t) {
          const ErrorCode error = socket_.is_open() ? result : ErrorCode(asio::error::timed_out);
          if (!error) return (this->*next)();
          if (before > 0) return done_(broken_handshake(error));
          done_({HandshakeResult::Kind::Failed, "no greeting came: " + error.message()});
        });
  }

  void check_version() {
    if (const std::optional<HandshakeResult> refusal = check_greeting(received_))
      return done_(*refusal);
    read(kPreambleBytes - kGreetingBytes, &ClientHandshake::send_proof);
  }

  void send_proof() {
    const std::string own = preamble(credentials_.job);
    if (!same_job(own, received_)) {
      write_bytes(socket_, own + std::string(kProofBytes, '\0'));
      return done_(other_job());
    }
    write_bytes(socket_, own + proof(credentials_.secret, 'D', received_ + own));
    expected_proof_ = proof(credentials_.secret, 'L', received_ + own);
    read(kProofBytes, &ClientHandshake::finish);
  }

  void finish() { done_(check_proof(received_.substr(kPreambleBytes), expected_proof_)); }

  Socket& socket_;
  Credentials credentials_;
  HandshakeHandler done_;
  std::string received_;
  std::string expected_proof_;
};

}  // namespace

std::string random_token() { return boost::algorithm::hex(random_bytes(kNonceBytes)); }

void server_handshake(Socket& socket, const Credentials& credentials, HandshakeHandler done) {
  const std::string own = preamble(credentials.job);
  write_bytes(socket, own);
  const auto reply = std::make_shared<std::string>(kPreambleBytes + kProofBytes, '\0');
  asio::async_read(
      socket, asio::buffer(*reply),
      [&socket, secret = credentials.secret, own, reply, done = std::move(done)](
          const ErrorCode& error, std::size_t) {
        done(error ? broken_handshake(error) : answer_client(socket, secret, own, *reply));
      });
}

void client_handshake(Socket& socket, const Credentials& credentials, HandshakeHandler done) {
  std::make_shared<ClientHandshake>(socket, credentials, std::move(done))->start();
}

HandshakeResult client_handshake(asio::io_context& io, Socket& socket,
                                 const Credentials& credentials, Deadline deadline) {
  const auto result = std::make_shared<std::optional<HandshakeResult>>();
  client_handshake(socket, credentials, [result](const HandshakeResult& own) { *result = own; });
  const auto done = [&] { return result->has_value(); };
  if (!run_until(io, deadline, done)) {
    socket.close();
    run_until(io, Deadline::max(), done);  // The pending read still refers to the socket.
  }
  return result->value();
}

}  // namespace rankwise::tcp
