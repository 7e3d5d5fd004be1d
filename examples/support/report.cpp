// Implements the examples' output. The hash of the weights comes from OpenSSL, and lets two runs be
// compared bit for bit.

#include "report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/sha.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <vector>

Progress::Progress(std::int64_t steps, std::int64_t steps_per_epoch, std::int64_t done)
    : steps_(steps),
      steps_per_epoch_(steps_per_epoch),
      done_(done),
      first_step_(done + 1),
      terminal_(isatty(STDOUT_FILENO) == 1) {}

void Progress::finish_step(double loss, std::int64_t samples) {
  const std::int64_t epoch = done_ / steps_per_epoch_ + 1;
  ++done_;
  epoch_loss_ += loss;
  epoch_samples_ += samples;
  std::string line = fmt::format("epoch={} step={}/{} loss={:.4f}", epoch, done_, steps_,
                                 epoch_loss_ / static_cast<double>(epoch_samples_));
  if (first_step_ > (epoch - 1) * steps_per_epoch_ + 1)
    line += fmt::format(" (steps {}-{} only)", first_step_, done_);
  if (done_ % steps_per_epoch_ == 0 || done_ == steps_) {
    fmt::print("{}{}\n", terminal_ ? "\r\033[K" : "", line);
    epoch_loss_ = 0;
    epoch_samples_ = 0;
  } else if (terminal_ && done_ % 8 == 0) {
    constexpr int kWidth = 30;
    fmt::print("\r\033[K{} [{:{}}]", line, std::string(kWidth * done_ / steps_, '#'), kWidth);
  }
  std::fflush(stdout);
}

void print_line(std::string_view line) {
  fmt::print("{}\n", line);
  if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category(), "stdout");
}

std::string sha256_of(const rankwise::train::Parameters& parameters) {
  std::vector<unsigned char> bytes;
  for (const rankwise::train::Parameter& parameter : parameters) {
    const auto* first = static_cast<const unsigned char*>(parameter.value.data());
    bytes.insert(bytes.end(), first, first + parameter.value.bytes());
  }
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(bytes.data(), bytes.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}
