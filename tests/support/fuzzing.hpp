#pragma once

#include <cstdlib>
#include <random>
#include <string>

namespace rankwise::test {

/// RANKWISE_FUZZ_ROUNDS makes a longer run.
inline int fuzz_rounds() {
  const char* rounds = std::getenv("RANKWISE_FUZZ_ROUNDS");
  return rounds == nullptr ? 1500 : std::stoi(rounds);
}

/// With one to three random edits.
inline std::string damaged(std::string bytes, unsigned seed) {
  std::mt19937 random(seed);
  for (auto edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
    const std::size_t at = random() % bytes.size();
    const std::size_t length = 1 + random() % 8;
    switch (random() % 6) {
      case 0:
        bytes.erase(at, length);
        break;
      case 1:
        bytes.insert(at, bytes.substr(random() % bytes.size(), 64 * length));
        break;
      case 2:
        bytes.replace(at / 8 * 8, 8, 8, random() % 2 == 0 ? '\xff' : '\x7f');
        break;
      case 3:
        bytes[at] = static_cast<char>('0' + random() % 10);
        break;
      default:
        bytes[at] = static_cast<char>(bytes[at] ^ (1 << random() % 8));
    }
  }
  return bytes;
}

}  // namespace rankwise::test
