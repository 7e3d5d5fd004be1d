// This header starts a world, which is the set of all ranks of a job, and gives each rank its first
// ProcessGroup. Most programs call run(), and tests call simulate(). Several worlds can run at
// once, even in one process.

#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "rankwise/config.hpp"
#include "rankwise/elastic.hpp"
#include "rankwise/process_group.hpp"

namespace rankwise {

/// The function that each rank runs. Its argument is the group of all ranks, the world. Where ranks
/// are threads, they all call the same function object at the same time.
using RankMain = std::function<void(ProcessGroup&)>;

/// Starts a world, and runs `rank_main` in it. If a launcher such as torchrun, or Config::rank,
/// gives this process a rank, it runs that one rank on the calling thread. Otherwise it runs every
/// rank, each on a new thread unless there is only one. It returns when all ranks have finished.
///
/// If the world fails, it throws the first error. An exception that leaves `rank_main` ends the
/// world: the other ranks get a PeerError, and run() rethrows the original exception in the process
/// that raised it. A bad config throws a ConfigError.
void run(const Config& config, const RankMain& rank_main);

/// Does the same with the config that Config::from_environment() returns.
void run(const RankMain& rank_main);

/// The function that each member of an elastic job runs, once in each generation.
using ElasticMain = std::function<void(ProcessGroup&, const Generation&)>;

/// Works as run() does, but goes on when ranks are lost or join. Every member's `rank_main` is then
/// unwound by a PeerError, and called again on the same thread with a smaller or a larger world, in
/// which the survivors keep their order. Memory outside `rank_main` stays, but the outputs of
/// unfinished calls, and all that was computed from them, are undefined.
///
/// It returns when the survivors have finished. It throws the PeerError if this member was dropped,
/// if fewer than Config::Elastic::min_size survive, or if the survivors are not more than half of
/// the generation, or exactly half with its rank 0. Any other error ends the job, as in run().
void run_elastic(const Config& config, const ElasticMain& rank_main);

/// The ranks that launch() runs in the background. The destructor waits for them. If the world
/// failed and join() was never called, the destructor prints the error on standard error.
class [[nodiscard]] Launched {
 public:
  Launched(Launched&&) noexcept = default;
  Launched& operator=(Launched&&) noexcept = default;

  /// Blocks until the world has ended, and then returns or throws as run() does. Every further call
  /// has the same result.
  void join();
  /// Returns whether a rank of this process has ended with an error, or the world could not start.
  /// Other ranks may still be running. It does not block.
  bool failed() const;
  /// Returns whether join() would return or throw without blocking.
  bool finished() const;

 private:
  friend Launched launch(const Config& config, RankMain rank_main);
  struct State;
  explicit Launched(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// Starts run() on another thread, and returns at once. It throws only a UsageError for an empty
/// function or a ConfigError for a bad config. Launched::join() throws any later error.
Launched launch(const Config& config, RankMain rank_main);

namespace detail {
/// Returns `config` checked and changed to run every rank on the simulator, whatever its backend
/// and the launcher say.
Config simulated(Config config);
/// Implements run() for a config that is already checked and completed.
void run_resolved(const Config& config, const RankMain& rank_main);
}  // namespace detail

/// Runs every rank on the simulator, whatever the config's backend and the launcher say. It blocks
/// and throws as run() does. If `rank_main` returns a value, it returns a vector of the ranks'
/// values in rank order, without those that Config::Sim::play leaves out.
template <class F>
auto simulate(const Config& config, F rank_main) {
  const Config resolved = detail::simulated(config);
  using Result = std::decay_t<std::invoke_result_t<F&, ProcessGroup&>>;
  if constexpr (std::is_void_v<Result>) {
    detail::run_resolved(resolved, std::ref(rank_main));
  } else {
    std::vector<std::optional<Result>> by_rank(resolved.world_size.value_or(1));
    detail::run_resolved(resolved, [&](ProcessGroup& world) {
      std::optional<Result>& result = by_rank[world.rank()];
      result.emplace(rank_main(world));
    });
    std::vector<Result> results;
    results.reserve(by_rank.size());
    for (std::optional<Result>& result : by_rank) {
      if (result) results.push_back(std::move(*result));
    }
    return results;
  }
}

/// Does the same with the default config and `world_size` ranks.
template <class F>
auto simulate(int world_size, F rank_main) {
  Config config;
  config.world_size = world_size;
  return simulate(config, std::move(rank_main));
}

/// One rank of a world, for a program that has its own main loop and cannot pass a
/// function to run(). The constructor and close() correspond to PyTorch's
/// init_process_group and destroy_process_group.
class Process {
 public:
  /// Joins the world, and blocks until all ranks have joined. The rank comes from the launcher or
  /// from Config::rank. With neither, the world has one rank, and a larger world_size throws a
  /// ConfigError. If the rank has a GPU, that GPU becomes the calling thread's current device.
  explicit Process(const Config& config);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  /// Calls close(), and prints any error on standard error instead of throwing it. If an exception
  /// is unwinding the stack, it ends the world, and the other ranks get a PeerError.
  ~Process();

  /// Returns the group of all ranks.
  ProcessGroup& world() { return world_; }
  /// Waits for this rank's pending calls, and then for all other ranks to finish. If the world has
  /// failed, it throws the first error. A second call does nothing.
  void close();

 private:
  std::shared_ptr<detail::Rank> rank_;
  ProcessGroup world_;
  int exceptions_at_start_;
};

}  // namespace rankwise
