// Implements OutputRelay. It waits while the target is full, so a slow reader slows the ranks down
// and no output is lost.

#include "run/output_relay.hpp"

#include <poll.h>

#include <algorithm>
#include <array>
#include <climits>

namespace rankwise::cli {
namespace {

/// A longer line is broken in two, so that memory stays bounded if a rank never ends its line.
constexpr std::size_t kMaxLineBytes = std::size_t{1} << 20;

bool is_ready(int descriptor, short event, int milliseconds) {
  pollfd watched{descriptor, event, 0};
  return poll(&watched, 1, milliseconds) > 0;
}

}  // namespace

OutputRelay::OutputRelay(std::string prefix, int target, std::function<bool()> interrupted)
    : prefix_(std::move(prefix)), target_(target), interrupted_(std::move(interrupted)) {}

OutputRelay::~OutputRelay() {
  while (is_ready(read_end(), POLLIN, 0) && forward_some()) {
  }
  if (!line_.empty()) write_line(line_);
}

bool OutputRelay::forward_some() {
  std::array<char, 1 << 16> buffer{};
  const ssize_t count = read(read_end(), buffer.data(), buffer.size());
  if (count <= 0) return false;
  for (const char c : std::string_view(buffer.data(), count)) {
    if (c != '\n') line_ += c;
    if ((c == '\n' || line_.size() == kMaxLineBytes) && !write_line(std::exchange(line_, {})))
      return false;
  }
  return true;
}

bool OutputRelay::write_line(std::string_view line) {
  const std::string text = prefix_ + std::string(line) + '\n';
  for (std::string_view rest = text; !rest.empty() && wait_for_target();) {
    // A pipe that is ready takes this much without blocking.
    const ssize_t count = write(target_, rest.data(), std::min<std::size_t>(rest.size(), PIPE_BUF));
    if (count >= 0) {
      rest.remove_prefix(count);
    } else if (errno != EAGAIN) {
      return false;
    }
  }
  return true;
}

bool OutputRelay::wait_for_target() {
  while (!is_ready(target_, POLLOUT, stalled_ ? 0 : 1000)) {
    stalled_ = interrupted_();
    if (stalled_) return false;
  }
  return true;
}

}  // namespace rankwise::cli
