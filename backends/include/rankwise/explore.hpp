// This header declares explore(), which runs a test on many simulated worlds to find the sizes,
// timings and crashes under which it fails. It is meant for unit tests, and needs no launcher.

#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "rankwise/config.hpp"
#include "rankwise/errors.hpp"
#include "rankwise/run.hpp"

namespace rankwise {

/// The simulated worlds that explore() tries. For each size, from the smallest, it runs `config` as
/// it is, then once for each seed with jitter, and then once for each crash point.
struct Exploration {
  /// The config from which each world starts. Its backend is replaced by the simulator. A fault
  /// that names a rank outside a world is left out of that world.
  Config config;
  /// The world sizes to try. If it is empty, explore() uses the config's world size, or 1, 2, 3, 5
  /// and 8 if the config has none.
  std::vector<int> world_sizes;
  /// The number of seeds to try for each size. They are the seeds that follow the config's own.
  int seeds = 20;
  /// The value of Config::Sim::jitter in the runs with those seeds.
  double jitter = 3;
  /// Whether to crash each rank at each of its calls. Every crash takes a world of its own, which
  /// runs without the jitter above.
  bool crashes = false;
};

/// The error that explore() throws for the first world in which the test fails. No smaller world
/// that was tried has failed. The message ends with the world's config, as one line of JSON.
class Counterexample : public Error {
 public:
  /// Makes the error for a test that threw `cause` in the world `config`.
  Counterexample(const std::string& message, std::vector<int> ranks, Config config,
                 std::exception_ptr cause)
      : Error(message, std::move(ranks)), config_(std::move(config)), cause_(std::move(cause)) {}

  /// Returns the config of the world that failed. simulate() with this config repeats the run
  /// exactly, but throws only the world's first error. To see again what a surviving rank threw
  /// after a crash, pass the config to explore().
  const Config& config() const { return config_; }
  /// Returns the exception that the test threw.
  const std::exception_ptr& cause() const { return cause_; }

 private:
  Config config_;
  std::exception_ptr cause_;
};

/// Runs `rank_main` as every rank of each world, one world after another, and returns the number of
/// worlds. A test fails by throwing, and explore() then throws a Counterexample. The PeerError that
/// an injected crash causes is not a failure, but any other exception of a surviving rank is. If a
/// world's config is invalid, it throws a ConfigError before it runs any world.
std::int64_t explore(const Exploration& worlds, const RankMain& rank_main);

namespace detail {
std::int64_t explore_elastic(Exploration worlds, const ElasticMain& rank_main);
}  // namespace detail

/// Does the same with run_elastic(). With Exploration::crashes, it crashes each member at each of
/// its calls and messages. It then combines each crash with a second one, of each survivor at each
/// later message, and at each later call up to its second commit() in one world. A job that ends
/// because faults have left too few members is not a failure.
///
/// It is a template so that a function that fits both overloads, as a result of std::bind does, is
/// taken for a RankMain.
template <class = void>
std::int64_t explore(const Exploration& worlds, const ElasticMain& rank_main) {
  return detail::explore_elastic(worlds, rank_main);
}

/// Calls `test` once with the config of each world, and otherwise behaves as above. Use it for a
/// test that calls simulate() itself, in order to check the results or to restart after a crash.
/// If the config has `elastic`, the worlds are those of an elastic job, for a test that calls
/// run_elastic().
std::int64_t explore(const Exploration& worlds, const std::function<void(const Config&)>& test);

}  // namespace rankwise
