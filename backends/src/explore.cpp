// Implements explore(), which runs a test on many simulated worlds, one after the other. The worlds
// differ in size, in their timing jitter, and in which rank crashes at which call. An elastic job
// also gets a second crash, in its recovery from the first.

#include "rankwise/explore.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>

#include "elastic_loop.hpp"
#include "rank_main.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/config/played_ranks.hpp"
#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/elastic_sim.hpp"
#include "rankwise/detail/membership/generation.hpp"
#include "rankwise/preemption.hpp"
#include "simulated_job.hpp"

namespace rankwise {
namespace {

using Test = std::function<void(const Config&)>;

constexpr int kNoRank = -1;
/// A member's recovery lasts until it enters this many calls of commit() in the next world. A
/// program may use one to settle what it has restored, and the next then ends a whole step.
constexpr std::int64_t kCommitsOfRecovery = 2;

/// What has crashed in the worlds of one test.
struct Crashes {
  std::atomic<int> latest = kNoRank;
  /// It is null unless an elastic job has had a crash.
  std::shared_ptr<const std::vector<sim::CrashRecord>> records;

  const sim::CrashRecord* record_of(int id) const {
    if (!records) return nullptr;
    const auto found = std::ranges::find(*records, id, &sim::CrashRecord::id);
    return found == records->end() ? nullptr : &*found;
  }
};

std::shared_ptr<Crashes> watch_crashes(Config& config) {
  auto crashes = std::make_shared<Crashes>();
  config.sim.on_crash = [crashes, user_callback = config.sim.on_crash](int rank) {
    crashes->latest = rank;
    if (auto records = sim::crashes_of_this_job()) crashes->records = std::move(records);
    if (user_callback) user_callback(rank);
  };
  return crashes;
}

/// Removes the regular file that `path` leads to. Symbolic links stay, as they do when a trace is
/// written.
void remove_plain_file(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::path file = std::filesystem::canonical(path, ignored);
  if (std::filesystem::is_regular_file(file, ignored)) std::filesystem::remove(file, ignored);
}

/// An exception from the user's code, and the rank that threw it.
struct RankException {
  std::exception_ptr cause;
  int rank;
};

[[noreturn]] void throw_counterexample(const Config& config, std::int64_t passed,
                                       const RankException& thrown) {
  std::string text = "something that is not a std::exception, as a failed REQUIRE does";
  std::vector<int> ranks;
  std::string thrower = "the test threw: ";
  if (thrown.rank != kNoRank) {
    ranks = {thrown.rank};
    thrower = fmt::format("rank {} threw: ", thrown.rank);
  }
  try {
    std::rethrow_exception(thrown.cause);
  } catch (const Error& error) {
    text = error.what();
    if (!error.ranks().empty()) {
      ranks = error.ranks();
      thrower.clear();
    }
  } catch (const std::exception& error) {
    text = error.what();
  } catch (const Preempted& preempted) {
    text = fmt::format("Preempted, which the test must catch: {}", preempted.what());
  } catch (...) {  // NOLINT(bugprone-empty-catch): the text above says so.
  }
  const int size = config.world_size.value();
  throw Counterexample(
      fmt::format("explore: a world of {} {} failed, after {} that passed\n{}{}\nreplay: {}", size,
                  size == 1 ? "rank" : "ranks", passed, thrower, text, detail::brief_json(config)),
      std::move(ranks), config, thrown.cause);
}

/// A crash that explore() has added, and how far the job had got by then.
struct CrashPoint {
  Fault fault;
  sim::CrashRecord record;
};

class Explorer {
 public:
  Explorer(const Exploration& plan, const Test& test) : plan_(plan), test_(test) {}

  std::int64_t run() {
    if (plan_.seeds < 0 || !test_)
      throw UsageError("explore needs a test, and a count of seeds from 0");
    // All configs are validated first, so that a bad plan is a ConfigError and not
    // a Counterexample.
    std::map<int, Config> worlds;
    for (const int size : sizes()) {
      worlds[size] = world_of(size);
      detail::validate(jittered(worlds[size], 0));
      if (plan_.config.elastic) detail::require_size_within_limits(worlds[size]);
    }
    for (const auto& [size, world] : worlds) {
      run_test(world);
      for (int i = 1; i <= plan_.seeds; ++i) run_test(jittered(world, i));
      if (plan_.crashes) world.elastic ? crash_elastic_job(world) : crash_at_every_call(world);
    }
    return passed_;
  }

 private:
  std::vector<int> sizes() const {
    if (!plan_.world_sizes.empty()) return plan_.world_sizes;
    if (plan_.config.world_size) return {*plan_.config.world_size};
    const Config::Elastic limits = plan_.config.elastic.value_or(Config::Elastic());
    std::vector<int> sizes{1, 2, 3, 5, 8};
    std::erase_if(sizes, [&](int size) {
      return size < limits.min_size || size > limits.max_size.value_or(size);
    });
    if (sizes.empty()) return {limits.min_size};
    return sizes;
  }

  Config world_of(int size) const {
    Config config = plan_.config;
    config.world_size = size;
    const auto is_absent = [ids = detail::count_member_ids(config, size)](int id) {
      return id >= ids;
    };
    std::erase_if(config.sim.faults, [&](const Fault& fault) {
      return is_absent(fault.rank) || is_absent(fault.peer.value_or(0));
    });
    for (Fault& fault : config.sim.faults) std::erase_if(fault.side, is_absent);
    return detail::simulated(config);
  }

  Config jittered(Config config, int index) const {
    config.seed += index;
    config.sim.jitter = plan_.jitter;
    return config;
  }

  /// Crashes each rank at its first call, then at its second, and so on, so that the first failure
  /// found is the earliest. A rank is done once it finishes before the call that would crash it.
  void crash_at_every_call(Config world) {
    // The config's own crashes could happen first and hide the ones that are added here.
    std::erase_if(world.sim.faults, [](const Fault& fault) {
      return fault.kind == Fault::Kind::Crash || fault.kind == Fault::Kind::Restart;
    });
    std::vector<int> ranks = detail::PlayedRanks(world).list();
    for (std::int64_t call = 1; !ranks.empty(); ++call) {
      std::vector<int> crashed_ranks;
      for (const int rank : ranks) {
        if (run_test(with(world, {.rank = rank, .at_call = call}))->latest == rank)
          crashed_ranks.push_back(rank);
      }
      ranks = std::move(crashed_ranks);
    }
  }

  /// Tries all single crashes before any pair, so that the first failure found is the simplest. The
  /// config's restarts stay, because only they bring newcomers.
  void crash_elastic_job(Config world) {
    std::erase_if(world.sim.faults,
                  [](const Fault& fault) { return fault.kind == Fault::Kind::Crash; });
    const int ids = detail::count_member_ids(world, world.world_size.value());
    std::vector<CrashPoint> firsts;
    for (int id = 0; id < ids; ++id)
      std::ranges::move(crash_member(world, id, {}, INT64_MAX), std::back_inserter(firsts));
    for (const auto& [fault, record] : firsts) {
      for (int id = 0; id < std::ssize(record.progress); ++id) {
        if (id != record.id)
          crash_member(with(world, fault), id, record.progress[id], kCommitsOfRecovery);
      }
    }
  }

  /// Crashes the member at each message and each call that come after `done`, but at no call after
  /// it has entered that many commits in one world. Returns the crashes that have happened.
  std::vector<CrashPoint> crash_member(const Config& world, int id, sim::CrashRecord::Progress done,
                                       std::int64_t commits) {
    std::vector<CrashPoint> points;
    const auto crashes_at = [&](const Fault& fault) {
      const std::shared_ptr<const Crashes> crashes = run_test(with(world, fault));
      // The test may have used the config for a world of run(), which has no records.
      if (!crashes->records && crashes->latest == id && fault.at_call && !restarts(world, id)) {
        points.push_back({fault, {.id = id}});
        return true;
      }
      // One of the config's restarts may have come first.
      const sim::CrashRecord* record = crashes->record_of(id);
      if (record == nullptr || record->progress[id].calls < fault.at_call.value_or(0) ||
          record->progress[id].messages < fault.at_message.value_or(0))
        return false;
      points.push_back({fault, *record});
      return true;
    };
    while (crashes_at({.rank = id, .at_message = done.messages + 1})) ++done.messages;
    while (crashes_at({.rank = id, .at_call = done.calls + 1}) &&
           points.back().record.commits < commits)
      ++done.calls;
    return points;
  }

  static bool restarts(const Config& config, int id) {
    return std::ranges::any_of(config.sim.faults, [&](const Fault& fault) {
      return fault.kind == Fault::Kind::Restart && fault.rank == id;
    });
  }

  static Config with(Config config, const Fault& crash) {
    config.sim.faults.push_back(crash);
    return config;
  }

  /// Runs the test on one world, and throws a Counterexample if it fails.
  std::shared_ptr<const Crashes> run_test(const Config& config) {
    // The crash of a run that passed was planned, so its trace need not be kept.
    if (passed_ > 0) remove_plain_file(config.trace);
    Config watched = config;
    std::shared_ptr<const Crashes> crashes = watch_crashes(watched);
    try {
      test_(watched);
    } catch (const RankException& thrown) {
      throw_counterexample(config, passed_, thrown);
    } catch (...) {
      const std::exception_ptr cause = std::current_exception();
      // An elastic job ends with a MembershipChange only if too few members are left.
      const bool too_few = config.elastic && !config.sim.faults.empty() &&
                           detail::holds<detail::MembershipChange>(cause);
      if (!too_few && (crashes->records || !detail::is_failure_of(crashes->latest, cause)))
        throw_counterexample(config, passed_, {cause, kNoRank});
    }
    ++passed_;
    return crashes;
  }

  const Exploration& plan_;
  const Test& test_;
  std::int64_t passed_ = 0;
};

/// Runs simulate(), and also checks what each rank threw. simulate() throws only the first cause,
/// which after a crash would hide any other error in the surviving ranks.
void simulate_with_survivors(Config config, const RankMain& rank_main) {
  const std::shared_ptr<const Crashes> crashes = watch_crashes(config);
  std::vector<std::exception_ptr> thrown(config.world_size.value());
  try {
    const detail::QuietRethrowScope quiet;
    simulate(config, [&](ProcessGroup& world) {
      std::exception_ptr& own = thrown[world.rank()];
      try {
        rank_main(world);
      } catch (...) {
        own = std::current_exception();
        throw;
      }
    });
  } catch (...) {
    const int crashed = crashes->latest;
    for (int rank = 0; rank < std::ssize(thrown); ++rank) {
      if (!thrown[rank] || rank == crashed || detail::is_failure_of(crashed, thrown[rank]))
        continue;
      if (crashed != kNoRank || thrown[rank] == std::current_exception())
        throw RankException{thrown[rank], rank};
    }
    throw;
  }
}

/// Runs run_elastic(), and also checks what each member threw. A loss that ends a world would
/// otherwise hide an exception that a survivor throws at about the same time.
void run_elastic_with_survivors(Config config, const ElasticMain& rank_main) {
  const std::shared_ptr<const Crashes> crashes = watch_crashes(config);
  std::mutex mutex;
  std::map<std::pair<int, int>, RankException> thrown;  // By the generation and the member's id.
  std::exception_ptr cause;
  try {
    const detail::QuietRethrowScope quiet;
    detail::run_simulated_job(config, [&](ProcessGroup& world, const Generation& generation) {
      try {
        rank_main(world, generation);
      } catch (const detail::MembershipChange&) {
        throw;
      } catch (...) {
        const std::scoped_lock lock(mutex);
        const int id = generation.members[world.rank()];
        thrown[{generation.number, id}] = {std::current_exception(), id};
        throw;
      }
    });
  } catch (...) {
    cause = std::current_exception();
  }
  const bool ends_for_other_cause = cause && !detail::holds<detail::MembershipChange>(cause);
  for (const auto& [place, exception] : thrown) {
    if (ends_for_other_cause ? exception.cause == cause
                             : crashes->record_of(exception.rank) == nullptr)
      throw RankException(exception);
  }
  if (cause) std::rethrow_exception(cause);
}

}  // namespace

std::int64_t detail::explore_elastic(Exploration worlds, const ElasticMain& rank_main) {
  if (!rank_main) throw UsageError("explore was given an empty function");
  if (!worlds.config.elastic) worlds.config.elastic.emplace();
  sim::require_all_played(worlds.config);
  return explore(worlds,
                 [&](const Config& config) { run_elastic_with_survivors(config, rank_main); });
}

std::int64_t explore(const Exploration& worlds, const Test& test) {
  return Explorer(worlds, test).run();
}

std::int64_t explore(const Exploration& worlds, const RankMain& rank_main) {
  if (!rank_main) throw UsageError("explore was given an empty function");
  Exploration plain = worlds;
  plain.config.elastic.reset();
  return explore(plain, [&](const Config& config) { simulate_with_survivors(config, rank_main); });
}

}  // namespace rankwise
