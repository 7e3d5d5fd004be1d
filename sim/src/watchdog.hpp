#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

namespace rankwise::sim {

/// Barks when a counter has stood still for a while, by the wall clock. It doubles its patience
/// each time, so that a slow program is told only a few times.
class Watchdog {
 public:
  using Progress = std::function<std::uint64_t()>;
  using Bark = std::function<void(std::chrono::nanoseconds waited)>;

  /// Both functions run on the watchdog's own thread.
  Watchdog(std::chrono::nanoseconds patience, Progress progress, Bark bark);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

 private:
  void watch(std::chrono::nanoseconds patience, const Progress& progress, const Bark& bark);
  /// False once the watch is over.
  bool sleep(std::chrono::nanoseconds time);

  std::mutex mutex_;
  std::condition_variable on_stop_;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace rankwise::sim
