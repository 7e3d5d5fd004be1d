// These tests check which world sizes, seeds and crash points explore() tries, and that the failure
// it reports can be replayed. They run on the simulator.

#include <cstdio>
#include <filesystem>
#include <set>

#include "scratch.hpp"
#include "stderr_capture.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

template <class Test>
Counterexample counterexample(const Exploration& worlds, Test test) {
  try {
    explore(worlds, test);
  } catch (const Counterexample& found) {
    return found;
  }
  throw std::logic_error("explore found nothing");
}

Config replay_of(const Counterexample& found) {
  const std::string text = found.what();
  return Config::parse(text.substr(text.rfind("\nreplay: ") + 9));
}

TEST_CASE("a correct test passes in each size, seed and crash point") {
  const auto rank_main = [](ProcessGroup& world) {
    world.barrier();
    if (world.size() > 1 && world.rank() == 0) world.send(Tensor(), 1);
    if (world.rank() == 1) world.recv(Tensor(), 0);
  };
  CHECK(explore({}, rank_main) == 5 * 21);

  std::set<std::pair<int, std::int64_t>> points;
  explore({.world_sizes = {3}, .seeds = 0, .crashes = true}, [&](const Config& config) {
    try {
      simulate(config, rank_main);
    } catch (const PeerError&) {
      points.emplace(config.sim.faults.at(0).rank, config.sim.faults.at(0).at_call.value());
      throw;
    }
  });
  CHECK(points == decltype(points){{0, 1}, {0, 2}, {1, 1}, {1, 2}, {2, 1}});
}

TEST_CASE("the rank that threw is named once, in the report or else on standard error") {
  const auto rank_main = [](ProcessGroup& world) {
    if (world.rank() == 1) throw std::runtime_error("wrong");
  };
  const auto member_main = [&](ProcessGroup& world, const Generation&) { rank_main(world); };
  const auto test = [&](const Config& config) { simulate(config, rank_main); };
  const auto printed_by = [](const auto& explored) {
    const StderrCapture capture;
    counterexample({.world_sizes = {2}}, explored);
    std::fputs("\nend", stderr);
    return capture.read_until("\nend");
  };
  CHECK(printed_by(rank_main) == "\nend");
  CHECK(printed_by(member_main) == "\nend");
  CHECK(printed_by(test).starts_with("rankwise: rank 1 threw"));
}

TEST_CASE("every explored world writes its trace through a symbolic link") {
  const Scratch scratch;
  Config config = world_of("sim", 2);
  config.trace = scratch / "link.json";
  std::filesystem::create_symlink("target.json", config.trace);
  explore({.config = config, .seeds = 1, .crashes = true},
          [](ProcessGroup& world) { world.barrier(); });
  CHECK(std::filesystem::is_symlink(config.trace));
  CHECK(std::filesystem::exists(scratch / "target.json"));
  CHECK_FALSE(std::filesystem::exists(scratch / "target.attempt-1.json"));
}

TEST_CASE("the smallest failing size is reported, without jitter if it needs none") {
  const Counterexample found =
      counterexample({.world_sizes = {8, 5, 4, 3, 2}},
                     [](ProcessGroup& world) { world.reduce_scatter(Tensor::zeros({8})); });
  CHECK(std::string(found.what()).starts_with("explore: a world of 3 ranks failed, after 21"));
  CHECK(std::string(found.what()).ends_with(R"(replay: {"backend":"sim","world_size":3})"));
  CHECK_THROWS_AS(std::rethrow_exception(found.cause()), UsageError);
  CHECK(found.ranks() == std::vector{0});
}

TEST_CASE("jitter finds a bet on the timing, and the JSON replays it to the nanosecond") {
  const auto rank_main = [](ProcessGroup& world) {
    CommHandle handle = world.ibarrier();
    world.elapse(3ms);
    if (!handle.test()) throw std::logic_error("late at " + std::to_string(world.now().count()));
  };
  const Counterexample found = counterexample(
      {.config = slow_cluster(1), .world_sizes = {1, 2, 3}, .seeds = 200}, rank_main);
  CHECK(found.config().world_size == 2);
  CHECK(found.config().sim.jitter > 0);
  for (const Config& config : {found.config(), replay_of(found)}) {
    CHECK_THROWS_AS(simulate(config, rank_main), std::logic_error);
    try {
      simulate(config, rank_main);
    } catch (const std::logic_error& error) {
      CHECK_SAYS(Caught{found.what()}, " threw: " + std::string(error.what()) + "\n");
    }
  }
}

TEST_CASE("a survivor that takes a crash badly is a failure, which explore replays") {
  const auto rank_main = [](ProcessGroup& world) {
    world.barrier();
    try {
      world.barrier();
    } catch (const PeerError&) {
      throw std::logic_error("the handler is broken");
    }
  };
  const Counterexample found = counterexample({.seeds = 0, .crashes = true}, rank_main);
  CHECK_SAYS(Caught{found.what()}, "rank 1 threw: the handler is broken");
  CHECK(found.ranks() == std::vector{1});
  CHECK(replay_of(found).sim.faults == std::vector<Fault>{{.rank = 0, .at_call = 2}});
  CHECK_FAILS(Counterexample, "2 ranks failed, after 0 that passed\nrank 1 threw",
              explore({.config = replay_of(found)}, rank_main));
}

TEST_CASE("a PeerError that no crash explains is a failure, as is anything else thrown") {
  CHECK_FAILS(Counterexample, "rank 0 is odd", explore({.crashes = true}, [](ProcessGroup&) {
                throw PeerError("rank 0 is odd", {0});
              }));
  CHECK_FAILS(Counterexample, "not a std::exception", explore({}, [](ProcessGroup&) { throw 7; }));
}

TEST_CASE("the config's own faults stay, in the worlds that have their ranks") {
  Exploration worlds{.seeds = 1};
  worlds.config.sim.faults = {{.kind = Fault::Kind::CutLink, .rank = 0, .peer = 2}};
  const Counterexample found = counterexample(worlds, [](ProcessGroup& world) { world.barrier(); });
  CHECK(found.config().world_size == 3);
  CHECK_THROWS_AS(std::rethrow_exception(found.cause()), TimeoutError);
}

TEST_CASE("a bad plan is refused before any test runs") {
  const auto never = [](const Config&) { FAIL_CHECK("it ran"); };
  CHECK_FAILS(UsageError, "seeds from 0", explore({.seeds = -1}, never));
  CHECK_FAILS(ConfigError, "\"world_size\" is 0", explore({.world_sizes = {2, 0}}, never));
  CHECK_FAILS(ConfigError, "\"sim.jitter\" is -1", explore({.jitter = -1}, never));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
