#pragma once

#include <cstdint>
#include <limits>
#include <source_location>
#include <string_view>

#include "rankwise/process_group.hpp"

namespace rankwise {

/// A stream of random numbers, and a generator for <random> and std::shuffle. Its seed and its
/// position are all its state, so it is cheap to make, to store and to skip ahead. It is not for
/// secrets.
class Random {
 public:
  using result_type = std::uint64_t;

  /// With the seed() and position() of another, it goes on as that one would.
  explicit Random(std::uint64_t seed = 0, std::uint64_t position = 0)
      : seed_(seed), position_(position) {}

  std::uint64_t seed() const { return seed_; }
  /// Each draw below moves it by one.
  std::uint64_t position() const { return position_; }

  // Unlike the standard's distributions, these give the same numbers with every standard library.
  /// 64 random bits.
  std::uint64_t operator()();
  /// In [0, 1).
  double uniform();
  /// In [0, count), for a count above 0.
  std::int64_t below(std::int64_t count);
  /// With mean 0 and variance 1. Its last bits depend on the system's log and cos.
  double normal();

  /// Another stream, which depends on this one's seed and on the key alone.
  [[nodiscard]] Random keyed(std::string_view name) const;
  [[nodiscard]] Random keyed(std::int64_t index) const;

  /// The range of operator(), for <random>.
  static constexpr result_type min() { return 0; }
  static constexpr result_type max() { return std::numeric_limits<result_type>::max(); }
  bool operator==(const Random&) const = default;

 private:
  std::uint64_t seed_;
  std::uint64_t position_;
};

/// This rank's stream, given any group of its world. It starts from the config's seed and the rank
/// in the world, and lives as long as any of those groups.
Random& rank_random(const ProcessGroup& group);

/// A stream from the config's seed and the key alone, and so the same on any rank under any layout:
/// `keyed_random(world, "dropout").keyed(step).keyed(sample)`.
[[nodiscard]] Random keyed_random(const ProcessGroup& group, std::string_view name);
[[nodiscard]] Random keyed_random(const ProcessGroup& group, std::int64_t index);

/// While it lives, rank_random() gives the same numbers on all members of a group. Scopes nest.
class SameSeed {
 public:
  /// What follows its end, whether or not that comes by an exception.
  enum class After {
    Differ,  ///< Each member has a stream of its own; within an outer scope, that scope's.
    Keep,    ///< The common stream goes on.
  };

  /// Collective. Each member's stream makes one draw, and the first member's becomes the seed.
  [[nodiscard]] explicit SameSeed(const ProcessGroup& group, After after = After::Differ,
                                  CallSite site = std::source_location::current());
  SameSeed(const SameSeed&) = delete;
  SameSeed& operator=(const SameSeed&) = delete;
  ~SameSeed();

  /// The same on all members, for the program's other generators.
  std::uint64_t seed() const { return seed_; }

 private:
  ProcessGroup group_;
  After after_;
  std::uint64_t seed_;
  Random own_;
};

}  // namespace rankwise
