#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "communicators.hpp"
#include "huddle.hpp"
#include "progress.hpp"
#include "rankwise/config.hpp"

namespace rankwise::nccl {

/// A rank's launches, in the order of all ranks.
class LaunchQueue {
 public:
  struct Entry {
    LaunchPtr launch;
    std::shared_ptr<Huddle> huddle;  ///< Where its ranks are several threads.
  };

  void push(Entry entry);
  /// Empty if none comes for a while. An entry without a launch only ends the wait.
  Entry pop();

 private:
  std::mutex mutex_;
  std::condition_variable pushed_;
  std::deque<Entry> entries_;
  std::atomic<bool> filled_ = false;
  bool popped_ = false;  // The last time, so more may be near.
};

/// The one thread that gives a rank's work to NCCL, and the streams that it runs on.
class Launcher {
 public:
  /// It launches nothing more once `stop` is set.
  Launcher(Device gpu, Config::Nccl options, std::shared_ptr<LaunchQueue> queue,
           Communicators& communicators, Progress& progress, std::atomic<bool>& stop);
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  ~Launcher();

  /// After `stop` is set: waits for the thread, and then for the streams.
  void drain();

 private:
  void work();
  void perform(Launch& launch, Huddle* huddle);
  Track& track_of(const Route& route);
  void join(const Launch& launch, Huddle::Seat* seat);

  Device gpu_;
  Config::Nccl options_;
  std::shared_ptr<LaunchQueue> queue_;
  Communicators& communicators_;
  Progress& progress_;
  std::atomic<bool>& stop_;

  std::deque<Track> tracks_;  // The first is for all collectives.
  std::map<Route, Track*> transfer_tracks_;
  Tensor scratch_;
  Event offered_;
  Event taken_;
  std::thread thread_;
};

}  // namespace rankwise::nccl
