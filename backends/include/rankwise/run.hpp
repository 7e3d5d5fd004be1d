#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "rankwise/config.hpp"
#include "rankwise/process_group.hpp"

namespace rankwise {

/// What each rank does. It gets the group of all ranks, the world.
using RankMain = std::function<void(ProcessGroup&)>;

/// Runs `rank_main` as this process's rank under a launcher, and otherwise as every rank, each on a
/// thread. Returns when all ranks of the world have finished, or throws its first cause. If that is
/// the exception of a `rank_main` in this process, it throws that very exception.
void run(const Config& config, const RankMain& rank_main);

/// With Config::from_environment().
void run(const RankMain& rank_main);

/// Ranks that run in the background. Dropping it joins them, and prints any error that join() has
/// not thrown on standard error.
class [[nodiscard]] Launched {
 public:
  Launched(Launched&&) noexcept = default;
  Launched& operator=(Launched&&) noexcept = default;

  /// Ends as run() does, each time it is called.
  void join();
  /// True once a rank has ended in an error, or the world could not start. Others may still run.
  bool failed() const;
  /// True once join() would not block.
  bool finished() const;

 private:
  friend Launched launch(const Config& config, RankMain rank_main);
  struct State;
  explicit Launched(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// run() on other threads: it returns at once, and throws only for a bad argument or config.
Launched launch(const Config& config, RankMain rank_main);

namespace detail {
/// Every rank on the simulator, whatever the config's backend and the launcher say.
Config simulated(Config config);
void run_resolved(const Config& config, const RankMain& rank_main);
}  // namespace detail

/// run() on the simulator, whatever the launcher. Where `rank_main` returns a value, gives a vector
/// of them in rank order.
template <class F>
auto simulate(const Config& config, F rank_main) {
  const Config resolved = detail::simulated(config);
  using Result = std::decay_t<std::invoke_result_t<F&, ProcessGroup&>>;
  if constexpr (std::is_void_v<Result>) {
    detail::run_resolved(resolved, std::ref(rank_main));
  } else {
    std::vector<std::optional<Result>> slots(resolved.world_size.value_or(1));
    detail::run_resolved(resolved, [&](ProcessGroup& world) {
      std::optional<Result>& slot = slots[world.rank()];
      slot.emplace(rank_main(world));
    });
    std::vector<Result> results;
    results.reserve(slots.size());
    for (std::optional<Result>& slot : slots) results.push_back(std::move(slot).value());
    return results;
  }
}

/// The same with the default config, on that many ranks.
template <class F>
auto simulate(int world_size, F rank_main) {
  Config config;
  config.world_size = world_size;
  return simulate(config, std::move(rank_main));
}

/// One rank, for a program with its own main loop. The rank comes from the launcher or the config.
/// With neither, the world has one rank, and a larger world_size is a ConfigError.
class Process {
 public:
  /// Returns once all ranks have joined.
  explicit Process(const Config& config);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  /// Closes, and prints any error on standard error. While an exception unwinds, it ends the world.
  ~Process();

  /// The group of all ranks.
  ProcessGroup& world() { return world_; }
  /// Ends as run() does. A second call does nothing.
  void close();

 private:
  std::shared_ptr<detail::Rank> rank_;
  ProcessGroup world_;
  int exceptions_at_start_;
};

}  // namespace rankwise
