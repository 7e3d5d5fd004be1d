#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "launcher.hpp"
#include "rankwise/detail/control_plane.hpp"

namespace rankwise::nccl {

/// Reports a rank's errors and overdue launches to the world, and clears its GPU when the world
/// ends. It has a thread of its own, since any other may be blocked behind a kernel that spins.
class Watchdog {
 public:
  struct Ward {
    int rank;
    std::chrono::nanoseconds timeout;
    const tcp::ControlPlane& control;
    Communicators& communicators;
    Progress& progress;
    Launcher& launcher;
    std::atomic<bool>& stop;
  };

  explicit Watchdog(Ward ward) : ward_(ward), thread_(&Watchdog::watch, this) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { end(); }

  /// On return, the GPU runs none of the rank's work, and never will.
  void end();

 private:
  void watch();
  /// False if end() is called meanwhile.
  bool sleep(Clock::duration time);
  void look();
  void clear_gpu();

  Ward ward_;
  std::optional<Clock::time_point> failing_since_;
  bool reported_ = false;
  std::mutex mutex_;
  std::condition_variable called_;
  bool ending_ = false;
  std::thread thread_;
};

}  // namespace rankwise::nccl
