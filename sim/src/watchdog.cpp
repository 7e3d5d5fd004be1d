#include "watchdog.hpp"

#include <system_error>
#include <utility>

#include "rankwise/errors.hpp"

namespace rankwise::sim {

Watchdog::Watchdog(std::chrono::nanoseconds patience, Progress progress, Bark bark) {
  try {
    thread_ = std::thread(&Watchdog::watch, this, patience, std::move(progress), std::move(bark));
  } catch (const std::system_error& error) {
    throw BackendError(std::string("the simulator cannot start a thread: ") + error.what());
  }
}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
  }
  on_stop_.notify_one();
  thread_.join();
}

// It counts its own naps, so the time for which a debugger stops the whole process is just one.
void Watchdog::watch(std::chrono::nanoseconds patience, const Progress& progress,
                     const Bark& bark) {
  constexpr int kNaps = 8;
  std::uint64_t seen = 0;
  std::int64_t quiet_naps = 0;
  while (sleep(patience / kNaps)) {
    const std::uint64_t now = progress();
    quiet_naps = now == std::exchange(seen, now) ? quiet_naps + 1 : 0;
    if (quiet_naps != kNaps) continue;
    bark(patience);
    patience *= 2;
    quiet_naps = 0;
  }
}

bool Watchdog::sleep(std::chrono::nanoseconds time) {
  std::unique_lock lock(mutex_);
  return !on_stop_.wait_for(lock, time, [&] { return stopped_; });
}

}  // namespace rankwise::sim
