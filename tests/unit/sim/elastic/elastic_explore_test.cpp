// Tests which crashes explore() tries on an elastic job, and what it takes for a failure.

#include <set>

#include "counting_job.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("elastic");

Exploration crashes_among(int size) {
  return {.config = elastic_world(size, {}), .seeds = 0, .crashes = true};
}

TEST_CASE("each crash is combined with a second at each message and call of the recovery") {
  std::set<int> lost_at_start;
  // These are about member 2, after member 0 has crashed at its second call.
  std::set<std::int64_t> second_calls;
  int messages_between_worlds = 0;
  explore(crashes_among(3), [&](const Config& config) {
    const std::vector<Fault>& faults = config.sim.faults;
    const bool is_watched =
        faults.size() == 2 && faults[0] == Fault{.at_call = 2} && faults[1].rank == 2;
    // A test that runs no job has no crash, which ends the search for that member.
    if (faults.size() == 2 && !is_watched) return;
    CountingJob job(config, 3);
    try {
      job.run();
    } catch (const PeerError&) {
      if (is_watched && faults[1].at_message && job.visits.size() == 1) ++messages_between_worlds;
      throw;
    }
    CHECK(job.last_visit().after == CountingJob::expected(3));
    if (job.worlds().front().size() < 3) lost_at_start.insert(job.crashed.front());
    if (is_watched && faults[1].at_call) second_calls.insert(*faults[1].at_call);
  });
  CHECK(lost_at_start == std::set{0, 1, 2});
  // Call 3 restores the state, and calls 5 and 8 are the commits.
  CHECK(second_calls == std::set<std::int64_t>{3, 4, 5, 6, 7, 8});
  CHECK(messages_between_worlds >= 2);  // A promise and an acceptance.
}

TEST_CASE("a mistake that needs two crashes is found, and its config replays it") {
  const auto rank_main = [](ProcessGroup& world, const Generation& generation) {
    try {
      world.barrier();
    } catch (const PeerError&) {
      if (generation.number > 0 && world.size() == 2) throw std::logic_error("restoring is broken");
      throw;
    }
  };
  try {
    explore(crashes_among(3), rank_main);
    FAIL("explore found nothing");
  } catch (const Counterexample& found) {
    CHECK_SAYS(Caught{found.what()}, "threw: restoring is broken");
    CHECK(found.config().sim.faults.size() == 2);
    CHECK_FAILS(Counterexample, "after 0 that passed",
                explore({.config = Config::parse(found.config().to_json())}, rank_main));
  }
}

TEST_CASE("newcomers are crashed too, and the config's own restart ends no search") {
  Exploration worlds = crashes_among(2);
  worlds.config.sim.faults = {{.kind = Fault::Kind::Restart, .rank = 1, .at_call = 1}};
  std::set<std::int64_t> calls;
  explore(worlds, [&](const Config& config) {
    CountingJob job(config, 1);
    try {
      job.run();
    } catch (const CountingJob::StateLost&) {
      return;
    }
    const Fault& added = config.sim.faults.back();
    if (job.crashed == std::vector{1, 2} && added.at_call) calls.insert(*added.at_call);
  });
  CHECK(calls.contains(1));
}

void barrier_for_bind(ProcessGroup& world) { world.barrier(); }

TEST_CASE("explore tells the kinds of function apart, and keeps to the job's sizes") {
  CHECK(explore({.seeds = 0}, [](auto& world, const auto&) { world.barrier(); }) == 5);
  CHECK(explore({.seeds = 0}, std::bind(barrier_for_bind, std::placeholders::_1)) == 5);
  Exploration worlds{.seeds = 0};
  worlds.config.elastic = {.min_size = 2, .max_size = 5};
  CHECK(explore(worlds, [](ProcessGroup&, const Generation&) {}) == 3);
  CHECK_FAILS(UsageError, "empty function", explore(worlds, ElasticMain()));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
