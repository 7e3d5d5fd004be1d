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

/// The simulated worlds that explore() tries. For each size, from the smallest: `config` itself,
/// then each seed with jitter, then each crash point.
struct Exploration {
  /// Its backend is replaced. Faults that name a rank beyond a world are left out.
  Config config;
  /// Empty: the config's world size; or, without one, 1, 2, 3, 5 and 8.
  std::vector<int> world_sizes;
  /// How many, counted on from the config's.
  int seeds = 20;
  /// For those seeds: see Config::Sim.
  double jitter = 3;
  /// Crashes each rank at each of its calls, one to a world, without that jitter.
  bool crashes = false;
};

/// The first world in which a test failed, which is a smallest one. The message ends in its config,
/// as one line of JSON.
class Counterexample : public Error {
 public:
  Counterexample(const std::string& message, std::vector<int> ranks, Config config,
                 std::exception_ptr cause)
      : Error(message, std::move(ranks)), config_(std::move(config)), cause_(std::move(cause)) {}

  /// simulate() with this repeats the run exactly; explore() repeats the verdict too.
  const Config& config() const { return config_; }
  /// What the test threw.
  const std::exception_ptr& cause() const { return cause_; }

 private:
  Config config_;
  std::exception_ptr cause_;
};

/// Runs a test in each world, and returns how many those were. A test fails by throwing, and then
/// so does this, with a Counterexample. The PeerError of a crash that the config asks for is no
/// failure; what a rank throws in its place is.
std::int64_t explore(const Exploration& worlds, const RankMain& rank_main);

/// For a test that calls simulate() itself, to look at the results or to restart after a crash.
std::int64_t explore(const Exploration& worlds, const std::function<void(const Config&)>& test);

}  // namespace rankwise
