// Implements run(), launch() and Process, which are the ways to start a world. If this process has
// a single rank, run() uses the calling thread. Otherwise each rank gets a thread of its own.

#include "rankwise/run.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstdio>
#include <future>

#include "close_at_exit.hpp"
#include "rank_main.hpp"
#include "rankwise/detail/config/launcher.hpp"
#include "rankwise/detail/config/played_ranks.hpp"
#include "rankwise/detail/connect.hpp"
#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/threads.hpp"
#include "rankwise/preemption.hpp"

namespace rankwise {
namespace {

std::shared_ptr<detail::Rank> connect_one(const Config& config) {
  const Config resolved = detail::resolve(config);
  if (const int size = resolved.world_size.value_or(1); !resolved.rank && size > 1) {
    throw ConfigError(fmt::format(
        "\"world_size\" is {}, but a Process is one rank, and neither a launcher nor the config's "
        "\"rank\" says which; start it with `rankwise run` on \"tcp\", or use run()",
        size));
  }
  std::shared_ptr<detail::Rank> rank = detail::connect(resolved).front();
  detail::set_thread_device(*rank);
  return rank;
}

void require_function(const RankMain& rank_main, std::string_view caller) {
  if (!rank_main) throw UsageError(fmt::format("{} was given an empty function", caller));
}

void run_world(const Config& config, const RankMain& rank_main, std::atomic<bool>& failed) {
  detail::ProcessIdentity::mark_world_starter();
  const detail::Ranks ranks = detail::connect(config);
  const std::vector<int> numbers =
      config.rank ? std::vector{*config.rank} : detail::PlayedRanks(config).list();
  std::vector<detail::RankResult> results(ranks.size());
  detail::run_on_threads(numbers, [&](int i) {
    results[i] = detail::run_rank_main(*ranks[i], rank_main, [&] { failed = true; });
  });
  for (std::size_t i = 0; ranks.size() > 1 && i < ranks.size(); ++i) {
    if (results[i].is_own) detail::rethrow_from_thread(results[i].thrown, numbers[i]);
  }
  for (const detail::RankResult& result : results) {
    if (result.error()) std::rethrow_exception(result.error());
  }
  for (const detail::RankResult& result : results) {
    if (result.preempted) std::rethrow_exception(result.preempted);
  }
}

}  // namespace

Config detail::simulated(Config config) {
  config.backend = "sim";
  config.rank.reset();
  return resolve(std::move(config), [](const std::string&) { return std::nullopt; });
}

void detail::run_resolved(const Config& config, const RankMain& rank_main) {
  require_function(rank_main, "run");
  std::atomic<bool> failed = false;
  try {
    run_world(config, rank_main, failed);
  } catch (const Preempted&) {
    // An exception that nothing catches unwinds no stack. This handler makes sure that the world's
    // objects are destroyed before a Preempted ends the process.
    throw;
  }
}

void run(const Config& config, const RankMain& rank_main) {
  detail::run_resolved(detail::resolve(config), rank_main);
}

void run(const RankMain& rank_main) { run(Config::from_environment(), rank_main); }

struct Launched::State {
  std::atomic<bool> failed = false;
  bool joined = false;
  // This member is last, so that its thread ends before the others are destroyed.
  std::shared_future<void> outcome;

  ~State() {
    try {
      if (!joined && outcome.valid()) outcome.get();
    } catch (const Preempted& preempted) {
      std::fprintf(stderr, "rankwise: %s\n", preempted.what());
    } catch (const std::exception& error) {
      std::fprintf(stderr, "rankwise: %s\n", error.what());
    } catch (...) {
      std::fputs("rankwise: a rank threw something that is not a std::exception\n", stderr);
    }
  }
};

Launched launch(const Config& config, RankMain rank_main) {
  require_function(rank_main, "launch");
  detail::ProcessIdentity::mark_world_starter();
  auto state = std::make_shared<Launched::State>();
  state->outcome = std::async(
      std::launch::async,
      [resolved = detail::resolve(config), main = std::move(rank_main), &failed = state->failed] {
        try {
          run_world(resolved, main, failed);
        } catch (...) {
          failed = true;
          throw;
        }
      });
  return Launched(std::move(state));
}

bool Launched::failed() const { return state_ && state_->failed; }

bool Launched::finished() const {
  return !state_ || state_->outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void Launched::join() {
  if (!state_) return;
  state_->joined = true;
  state_->outcome.get();
}

Process::Process(const Config& config)
    : rank_(connect_one(config)),
      world_(rank_->make_world()),
      exceptions_at_start_(std::uncaught_exceptions()) {}

void Process::close() {
  if (!rank_) return;
  if (const std::exception_ptr cause = std::exchange(rank_, nullptr)->close()) {
    std::rethrow_exception(cause);
  }
}

Process::~Process() {
  const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
  try {
    if (unwinding && rank_) rank_->fail("an exception unwound its Process");
    if (!unwinding && rank_) detail::fail_exit_after_finisher_error(*rank_);
    close();
  } catch (const std::exception& error) {
    if (!unwinding) std::fprintf(stderr, "rankwise: %s\n", error.what());
  }
}

}  // namespace rankwise
