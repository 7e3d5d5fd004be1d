// Lets a process show through a file that it is alive, to processes on any host that share the file
// system. Checkpoints use it. A watcher only looks whether the file's time changes, so the hosts'
// clocks need not agree.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <utility>

#include "rankwise/detail/util/stoppable_thread.hpp"

namespace rankwise::train {

/// Returns a thread that touches the file four times a second. Throws a std::system_error if it
/// cannot start.
inline std::unique_ptr<detail::StoppableThread> start_heartbeat(std::filesystem::path file) {
  return std::make_unique<detail::StoppableThread>([file = std::move(file)](const auto& sleep) {
    while (sleep(std::chrono::milliseconds(250))) utimensat(AT_FDCWD, file.c_str(), nullptr, 0);
  });
}

/// Returns the time at which a file last changed. It opens the file, because NFS answers a plain
/// stat() from its cache.
inline std::optional<std::pair<std::int64_t, std::int64_t>> last_heartbeat(
    const std::filesystem::path& file) {
  const int descriptor = open(file.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return std::nullopt;
  struct stat status{};
  fstat(descriptor, &status);
  close(descriptor);
  return std::pair(status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

/// Measures for how long a heartbeat has been silent. It adds up the pauses between its looks, so
/// it leaves out the time for which this process was stopped.
class HeartbeatWatch {
 public:
  explicit HeartbeatWatch(std::filesystem::path file) : file_(std::move(file)) {}

  std::chrono::nanoseconds silence_after(std::chrono::nanoseconds pause) {
    const auto before = std::exchange(last_, last_heartbeat(file_));
    return silence_ = last_ == before ? silence_ + pause : std::chrono::nanoseconds();
  }

 private:
  std::filesystem::path file_;
  std::optional<std::pair<std::int64_t, std::int64_t>> last_;
  std::chrono::nanoseconds silence_{};
};

}  // namespace rankwise::train
