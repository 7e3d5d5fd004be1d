// Tests run_elastic() on the simulator, under each kind of fault and each trigger.

#include <atomic>

#include "counting_job.hpp"

// A namespace of its own keeps the kinds of fault from the tests that are compiled with this file.
namespace rankwise::test::elastic_faults {
namespace {

TEST_SUITE_BEGIN("elastic");

using enum Fault::Kind;

/// Runs a job of four steps, and checks its result. The first call of each world hands out the
/// state, and a step has three calls.
MemberLists worlds_under(const Config& config) {
  CountingJob job(config, 4);
  job.run();
  CHECK(job.last_visit().after == CountingJob::expected(4));
  return job.worlds();
}

TEST_CASE("an undisturbed job starts at time 0, and has one world") {
  for (const int size : {1, 2, 5}) {
    CountingJob job(elastic_world(size, {}), 2);
    job.run();
    CHECK(job.visits.size() == 1);
    CHECK(job.visits.at(0).size() == size);
    CHECK(job.last_visit().start == 0s);
    CHECK(job.last_visit().after == CountingJob::expected(2));
  }
}

TEST_CASE("faults name ids, count over all generations, and fire once") {
  CountingJob job(elastic_world(4, {{.rank = 0, .at_call = 3}, {.rank = 2, .at_call = 7}}), 4);
  job.run();
  CHECK(job.worlds() == MemberLists{{0, 1, 2, 3}, {1, 2, 3}, {1, 3}});
  CHECK(job.crashed == std::vector{0, 2});
  // Member 2's third call is the commit of the first step, and its sixth that of the second.
  CHECK(job.last_visit().before == CountingJob::expected(2));
  CHECK(job.last_visit().start > 2 * CountingJob::kStepTime);
  CHECK(job.last_visit().start < 3 * CountingJob::kStepTime);
}

TEST_CASE("ranks that crash at one call or at one time are all lost") {
  for (Fault fault : {Fault{.at_call = 5}, Fault{.at_time = 400ms}}) {
    Config config = elastic_world(5, {});
    for (const int rank : {3, 1}) {
      fault.rank = rank;
      config.sim.faults.push_back(fault);
    }
    CountingJob job(config, 4);
    job.run();
    CHECK(job.worlds() == MemberLists{{0, 1, 2, 3, 4}, {0, 2, 4}});
    CHECK(job.crashed == std::vector{1, 3});
  }
}

TEST_CASE("a founder that crashes at the start is not waited for") {
  for (const Fault& fault : {Fault{.rank = 0}, Fault{.rank = 0, .at_message = 1}}) {
    CountingJob job(elastic_world(3, {fault}), 1);
    job.run();
    CHECK(job.worlds() == MemberLists{{1, 2}});
    CHECK(job.last_visit().start < 1s);
  }
}

TEST_CASE("too few survivors end the job with a PeerError") {
  CHECK_FAILS(PeerError, "min_size",
              worlds_under(elastic_world(3, {{.rank = 1, .at_call = 2}}, {.min_size = 3})));
  CHECK_FAILS(PeerError, "more than half", worlds_under(elastic_world(2, {{.at_call = 2}})));
  CHECK(worlds_under(elastic_world(2, {{.rank = 1, .at_call = 2}})) == MemberLists{{0, 1}, {0}});
  CHECK_FAILS(PeerError, "was lost", worlds_under(elastic_world(1, {{.at_call = 2}})));
  CHECK_FAILS(PeerError, "was lost", worlds_under(elastic_world(1, {{.kind = Stall}})));
}

TEST_CASE("a frozen member is dropped at the timeout, whenever it wakes") {
  // It wakes during the first recovery, in the second world, in the second recovery, or never.
  for (const auto duration : {2500ms, 3200ms, 3700ms, 5000ms, 6000ms, 3'600'000ms}) {
    CAPTURE(duration.count());
    const MemberLists worlds = worlds_under(
        elastic_world(5, {{.kind = Stall, .rank = 0, .at_call = 2, .duration = duration},
                          {.kind = Stall, .rank = 3, .at_call = 7}}));
    CHECK(worlds == MemberLists{{0, 1, 2, 3, 4}, {1, 2, 3, 4}, {1, 2, 4}});
  }
  CHECK(worlds_under(elastic_world(2, {{.kind = Stall, .at_call = 2, .duration = 1s}})).size() ==
        1);
}

TEST_CASE("a partition leaves only the side with a quorum, however long the timeout") {
  for (const std::chrono::seconds timeout : {2s, 600s}) {
    Config config = elastic_world(5, {{.kind = Partition, .rank = 0, .at_call = 2, .side = {3}}});
    config.timeout = timeout;
    CHECK(worlds_under(config) == MemberLists{{0, 1, 2, 3, 4}, {1, 2, 4}});
  }
  CHECK(
      worlds_under(elastic_world(4, {{.kind = Partition, .rank = 2, .at_call = 2, .side = {0}}})) ==
      MemberLists{{0, 1, 2, 3}, {0, 2}});
  CHECK_FAILS(PeerError, "members",
              worlds_under(elastic_world(3, {{.kind = Partition, .rank = 0, .at_call = 2},
                                             {.kind = Partition, .rank = 1, .at_call = 2}})));
}

TEST_CASE("the quorum outwaits the silent leaders of the other side, however short the timeout") {
  Config config = elastic_world(9, {{.kind = Partition, .at_call = 2, .side = {1, 2, 3}}});
  config.timeout = 1s;
  CHECK(worlds_under(config).back() == std::vector{4, 5, 6, 7, 8});
}

TEST_CASE("of two living members, rank 0 goes on even if it is the one to blame") {
  CHECK(worlds_under(elastic_world(2, {{.kind = Stall, .at_call = 2, .duration = 2500ms}})) ==
        MemberLists{{0, 1}, {0}});
}

TEST_CASE("a leader that freezes as it announces the first generation costs no other member") {
  // The announcements are among these messages.
  for (int message = 8; message <= 14; ++message) {
    CAPTURE(message);
    CountingJob job(elastic_world(4, {{.kind = Stall, .duration = 2600ms, .at_message = message}}),
                    1);
    job.run();
    CHECK(job.last_visit().members.size() >= 3);
    CHECK(job.last_visit().members.back() == 3);
  }
}

TEST_CASE("a commit after a caught PeerError does not count") {
  std::atomic<int> updates = 0;
  run_elastic(elastic_world(3, {{.at_call = 1}}), [&](ProcessGroup& world, const Generation& now) {
    if (now.number > 0) return;
    CHECK_THROWS_AS(world.barrier(), PeerError);
    commit(world, [&] { ++updates; });
  });
  CHECK(updates == 0);
}

TEST_CASE("a preemption of a survivor ends the job") {
  const auto steps = [](ProcessGroup& world, const Generation&) {
    for (int step = 0; step < 5; ++step) save_if_preempted(world, [] {});
  };
  CHECK_THROWS_AS(
      run_elastic(elastic_world(3, {{.at_call = 2}, {.kind = Preempt, .rank = 2, .at_call = 4}}),
                  steps),
      Preempted);
}

TEST_CASE("a partition outlasts its own rank") {
  CHECK(worlds_under(elastic_world(
            4, {{.rank = 0, .at_call = 2}, {.kind = Partition, .at_time = 700ms, .side = {2}}})) ==
        MemberLists{{0, 1, 2, 3}, {1, 2, 3}, {1, 3}});
}

TEST_CASE("a cut link costs one of its ends, and not that of a slow link beside it") {
  CHECK(worlds_under(elastic_world(4, {{.kind = CutLink, .rank = 1, .at_call = 2, .peer = 2},
                                       {.kind = SlowLink, .rank = 3, .factor = 1.2}})) ==
        MemberLists{{0, 1, 2, 3}, {0, 1, 3}});
}

TEST_CASE("a restart brings a newcomer after its duration, and faults can name that") {
  const Fault restart{.kind = Restart, .rank = 0, .at_call = 2, .duration = 500ms};
  CountingJob job(elastic_world(3, {restart}, {.max_size = 3}), 4);
  job.run();
  CHECK(job.worlds() == MemberLists{{0, 1, 2}, {1, 2}, {1, 2, 3}});
  CHECK(job.visits.at(2).at(1).before == CountingJob::expected(2));
  CHECK(job.visits.at(2).at(3).after == CountingJob::expected(4));

  CHECK(worlds_under(elastic_world(3, {restart, {.rank = 3, .at_call = 2}})) ==
        MemberLists{{0, 1, 2}, {1, 2}, {1, 2, 3}, {1, 2}});
  CHECK(worlds_under(elastic_world(3, {{.kind = Restart, .at_call = 2, .duration = 1h}})) ==
        MemberLists{{0, 1, 2}, {1, 2}});
  CHECK_FAILS(ConfigError, "is 4, but must be from 0 to 3",
              worlds_under(elastic_world(3, {restart, {.rank = 4}})));
  // A restart does not bring the member that it names.
  CHECK_FAILS(ConfigError, "is 3, but must be from 0 to 2",
              worlds_under(elastic_world(3, {{.kind = Restart, .rank = 3}})));
  CHECK(worlds_under(elastic_world(3, {{.kind = Restart, .rank = 3, .at_call = 1'000}, restart})) ==
        MemberLists{{0, 1, 2}, {1, 2}, {1, 2, 3}});
}

TEST_CASE("a user's exception ends the job, and so does one from on_crash") {
  const auto throws_later = [](ProcessGroup& world, const Generation& generation) {
    world.barrier();
    if (generation.number == 1 && world.rank() == 1) throw std::out_of_range("mine");
    world.barrier();
  };
  Config config = elastic_world(3, {{.at_call = 2}});
  CHECK_THROWS_AS(run_elastic(config, throws_later), std::out_of_range);
  config.sim.on_crash = [](int) { throw std::domain_error("mine"); };
  CHECK_THROWS_AS(run_elastic(config, throws_later), std::domain_error);
  config.sim.faults = {{.at_message = 1}};
  CHECK_THROWS_AS(run_elastic(config, throws_later), std::domain_error);
}

TEST_CASE("an elastic job cannot play only some ranks") {
  Config config = elastic_world(4, {});
  config.device = "meta";
  config.sim.play = {0};
  CHECK_FAILS(ConfigError, "\"sim.play\"", worlds_under(config));
}

TEST_CASE("under run(), a restart is a crash, and newcomers and messages have no faults") {
  const auto barrier = [](ProcessGroup& world) { world.barrier(); };
  CHECK_FAILS(PeerError, "rank 1 was lost",
              simulate(elastic_world(2, {{.kind = Restart, .rank = 1, .at_call = 1}}), barrier));
  CHECK_NOTHROW(simulate(elastic_world(2, {{.kind = Restart, .at_message = 1},
                                           {.rank = 2},
                                           {.kind = Partition, .rank = 2, .side = {0}},
                                           {.kind = CutLink, .rank = 0, .peer = 2}}),
                         barrier));
}

TEST_CASE("under run(), a partition stops the calls that cross it") {
  const auto transfer = [](int from, int to) {
    simulate(elastic_world(5, {{.kind = Partition, .rank = 0, .side = {1}}}),
             [=](ProcessGroup& world) {
               if (world.rank() == from) world.send(kilobytes(1), to);
               if (world.rank() == to) world.recv(kilobytes(1), from);
             });
  };
  CHECK_NOTHROW(transfer(0, 1));
  CHECK_NOTHROW(transfer(2, 3));
  const Caught error = caught<TimeoutError>([&] { transfer(3, 1); });
  CHECK_SAYS(error, "the fault partition is in effect");
  CHECK(error.ranks == std::vector{1});
}

TEST_CASE("an update may use its world's clock, even if that world has ended") {
  std::atomic<int> updates = 0;
  run_elastic(elastic_world(3, {{.rank = 2, .at_call = 1}}),
              [&](ProcessGroup& world, const Generation& generation) {
                if (generation.number > 0) return;
                // Rank 2 crashes last, when the others are in the commit.
                if (world.rank() == 2) world.elapse(1s);
                commit(world, [&] {
                  world.elapse(1ms);
                  if (world.now() >= 1s) ++updates;
                });
              });
  CHECK(updates == 2);
}

TEST_CASE("a call within an update is refused, even if no rank is lost") {
  const auto rank_main = [](ProcessGroup& world, const Generation& /*generation*/) {
    commit(world, [&] { world.barrier(); });
  };
  CHECK_FAILS(UsageError, "call within the update", run_elastic(elastic_world(2, {}), rank_main));
}

TEST_CASE("under run(), a loss is a plain PeerError") {
  try {
    run(elastic_world(2, {{.rank = 1, .at_call = 1}}),
        [](ProcessGroup& world) { world.barrier(); });
    FAIL("nothing was thrown");
  } catch (const PeerError& error) {
    CHECK(typeid(error) == typeid(PeerError));
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test::elastic_faults
