// These tests check the handshake's hashes against those of OpenSSL's usual interface.

#include "handshake/crypto.hpp"

#include <openssl/hmac.h>

#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("tcp");

std::string hmac_by_openssl(const std::string& key, const std::string& text) {
  std::string mac(tcp::kSha256Bytes, '\0');
  REQUIRE(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
               reinterpret_cast<const unsigned char*>(text.data()), text.size(),
               reinterpret_cast<unsigned char*>(mac.data()), nullptr) != nullptr);
  return mac;
}

TEST_CASE("the HMAC is OpenSSL's, for keys and texts on both sides of a block's size") {
  for (const std::size_t key_size : {0, 1, 63, 64, 65, 200}) {
    for (const std::size_t text_size : {0, 55, 56, 64, 129}) {
      const std::string key = tcp::random_bytes(key_size);
      const std::string text = tcp::random_bytes(text_size);
      CHECK(tcp::hmac_sha256(key, text) == hmac_by_openssl(key, text));
    }
  }
  CHECK(tcp::random_bytes(20) != tcp::random_bytes(20));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
