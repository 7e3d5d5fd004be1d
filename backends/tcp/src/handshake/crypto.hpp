// This header defines the hashes and the random bytes that the handshake is built on. A rank may be
// dialled while it closes in an exit handler. By then OpenSSL's own handler has freed the state
// that SHA256(), HMAC() and RAND_bytes() need. So these functions use only OpenSSL's plain SHA-256,
// which has no such state, and take random bytes from the kernel.

#pragma once

#include <openssl/sha.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <string_view>
#include <system_error>

#include "rankwise/errors.hpp"

namespace rankwise::tcp {

constexpr std::size_t kSha256Bytes = SHA256_DIGEST_LENGTH;

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
inline std::string sha256(std::string_view text) {
  std::string hash(kSha256Bytes, '\0');
  SHA256_CTX context{};
  if (SHA256_Init(&context) != 1 || SHA256_Update(&context, text.data(), text.size()) != 1 ||
      SHA256_Final(reinterpret_cast<unsigned char*>(hash.data()), &context) != 1) {
    throw BackendError("OpenSSL has no SHA-256");
  }
  return hash;
}
#pragma GCC diagnostic pop

/// Returns the HMAC of RFC 2104.
inline std::string hmac_sha256(std::string_view key, std::string_view text) {
  const auto padded_key = [&](char pad) {
    std::string block = key.size() > SHA256_CBLOCK ? sha256(key) : std::string(key);
    block.resize(SHA256_CBLOCK);
    for (char& byte : block) byte = static_cast<char>(byte ^ pad);
    return block;
  };
  return sha256(padded_key(0x5c) + sha256(padded_key(0x36).append(text)));
}

/// Returns up to 256 cryptographically random bytes.
inline std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  if (getentropy(bytes.data(), count) != 0)
    throw BackendError("the system has no random bytes: " + std::generic_category().message(errno));
  return bytes;
}

}  // namespace rankwise::tcp
