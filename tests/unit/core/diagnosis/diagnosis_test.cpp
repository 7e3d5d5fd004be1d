// Tests the text of the errors for deadlocks and mismatches, and which ranks they blame. The cases
// run on the simulator, or pass reports that they build themselves straight to the hang analysis.

#include <numeric>

#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/diagnosis/hang_analysis.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

Caught deadlock(int size, const RankMain& rank_main) {
  return caught<DeadlockError>([&] { simulate(size, rank_main); });
}

TEST_CASE("both sides send first, at any size") {
  for (const int count : {1, 16 << 20}) {
    const Caught error = deadlock(8, [&](ProcessGroup& world) {
      if (world.rank() < 2) world.send(Tensor::zeros({count}), 1 - world.rank(), at(41));
      world.allreduce(Tensor::zeros({64}), ReduceOp::Sum, at(88));
    });
    CHECK(error.ranks == std::vector{0, 1});
    if (count > 1) continue;
    CHECK(error.text == R"(deadlock: ranks 0 and 1 wait for each other
  rank 0     send to 1           float32[1]   job.cpp:41
  rank 1     send to 0           float32[1]   job.cpp:41
  ranks 2-7  allreduce #1 (sum)  float32[64]  job.cpp:88  (waiting for ranks 0-1)
hint: a send may block until its receive is posted; use isend, or receive first on one side)");
  }
}

TEST_CASE("a cycle through a transfer and two groups, with a rank that only waits for it") {
  const Caught error = deadlock(4, [](ProcessGroup& world) {
    const auto low = world.split(world.rank() < 2 ? 0 : -1, 0, "low");
    const auto middle = world.split(world.rank() % 3 == 0 ? -1 : 0, 0, "middle");
    if (world.rank() == 0) low->barrier(at(1));
    if (world.rank() == 1) middle->barrier(at(2));
    if (world.rank() >= 2) world.recv(Tensor(), 0, at(3));
  });
  CHECK(error.text == R"(deadlock: ranks 0-2 wait for each other
  rank 0     barrier #1 in "low"                 job.cpp:1  (waiting for rank 1)
  rank 1     barrier #1 in "middle"              job.cpp:2  (waiting for rank 2)
  ranks 2-3  recv from 0             float32[0]  job.cpp:3
cycle: rank 0 -> 1 -> 2 -> 0
hint: a rank is in a collective before it has made its end of a transfer; start that end first, with isend or irecv)");
  CHECK(error.ranks == std::vector{0, 1, 2});
}

TEST_CASE("collectives of two groups in opposite orders, even as i-calls") {
  const Caught error = deadlock(2, [](ProcessGroup& world) {
    const ProcessGroup twin = world.split(0, 0, "twin").value();
    const CommHandle first = (world.rank() == 0 ? world : twin).ibarrier(at(1));
    (world.rank() == 0 ? twin : world).barrier(at(2));
  });
  CHECK_SAYS(error, "rank 0  barrier #1 in \"twin\"  job.cpp:2  (behind an earlier collective)");
  CHECK_SAYS(error, "rank 1  barrier #1 in \"twin\"  job.cpp:1  (waiting for rank 0)");
  CHECK_SAYS(error, "look for one that a rank skips, or makes too late");
}

TEST_CASE("a send and its receive in two groups") {
  CHECK_SAYS(deadlock(2,
                      [](ProcessGroup& world) {
                        const ProcessGroup twin = world.split(0).value();
                        world.rank() == 0 ? world.send(Tensor(), 1) : twin.recv(Tensor(), 0);
                      }),
             "meet only within one group");
}

TEST_CASE("a call that is not waited for is shown, but makes no cycle") {
  for (const auto compute : {0ms, 1ms}) {
    const Caught error = deadlock(3, [&](ProcessGroup& world) {
      const CommHandle later = world.rank() == 1 ? world.irecv(Tensor(), 0, at(1)) : CommHandle();
      CommHandle first = world.irecv(Tensor(), world.rank() == 1 ? 2 : 1, at(2));
      world.elapse(compute);
      first.wait();
    });
    CHECK_SAYS(error, "recv from 0  float32[0]  job.cpp:1  (not yet waited for)");
    CHECK_SAYS(error, "recv from 2  float32[0]  job.cpp:2  (started, and now waited for)");
    CHECK_SAYS(error, "start all of them before the first wait");
    CHECK(error.ranks == std::vector{1, 2});
  }
}

TEST_CASE("the hints for a Python program name nothing that only C++ has") {
  for (const char* file : {"src/job.py", "<stdin>"}) {
    const Caught error = deadlock(2, [&](ProcessGroup& world) {
      for (CommHandle handle = world.irecv(Tensor(), 1 - world.rank(), {file, 1});
           !handle.test();) {
      }
    });
    CHECK_SAYS(error, "called is_completed()");
    CHECK(error.text.ends_with("with batch_isend_irecv before the first wait"));
  }
}

TEST_CASE("a rank that skips a collective in a grid stands out") {
  const Caught error = deadlock(64, [](ProcessGroup& world) {
    const ProcessGroup row = world.split(world.rank() / 8).value();
    const ProcessGroup column = world.split(world.rank() % 8).value();
    if (world.rank() != 41) row.barrier(at(1));
    column.barrier(at(2));
    world.barrier(at(3));
  });
  CHECK_SAYS(error, R"(the shortest cycle found:
  rank 40  barrier #1 in "world#1/5"  job.cpp:1  (waiting for rank 41)
  rank 41  barrier #3                 job.cpp:3  (waiting for rank 40))");
  CHECK_SAYS(error, "barrier #1 in \"world#2/0\"");
}

TEST_CASE("ranks that poll each other are a deadlock, and are told why") {
  for (const bool slow_bystander : {false, true}) {
    const Caught error = deadlock(9, [&](ProcessGroup& world) {
      if (world.rank() == 8) {
        world.elapse(slow_bystander ? 1h : 0h);
        return world.barrier();
      }
      for (CommHandle handle = world.irecv(Tensor(), (world.rank() + 1) % 8); !handle.test();) {
      }
    });
    CHECK_SAYS(error, "note: ranks 0-7 called test() 10000 times in a row");
    CHECK(error.ranks.size() == 8);
  }
}

TEST_CASE("a stop signal from a rank that has finished is not polled for ever") {
  const Caught error = deadlock(3, [](ProcessGroup& world) {
    const auto workers = world.split(world.rank() == 0 ? -1 : 0);
    if (!workers) return;
    for (CommHandle stop = world.irecv(Tensor(), 0); !stop.test();) workers->barrier();
  });
  CHECK(error.ranks == std::vector{0});
}

TEST_CASE("a rank with fewer batches has finished, and only it is to blame") {
  const Caught error = deadlock(3, [](ProcessGroup& world) {
    const auto pair = world.split(world.rank() < 2 ? 0 : -1, 0, "pair");
    for (int batch = 0; pair && batch < 5 + world.rank(); ++batch) {
      pair->allreduce(tensor({4.0F}).named("gradient"), ReduceOp::Sum, at(9));
    }
  });
  CHECK(error.text == R"(deadlock: rank 0 finished while rank 1 still waits for it
  rank 0  finished after allreduce #5 (sum) in "pair"  float32[1] "gradient"  job.cpp:9
  rank 1  allreduce #6 (sum) in "pair"                 float32[1] "gradient"  job.cpp:9  (waiting for rank 0)
hint: every member must make every collective; look for an early return, or a loop whose length differs by rank)");
  CHECK(error.ranks == std::vector{0});
}

TEST_CASE("a cycle and a finished rank are both reported") {
  const Caught error = deadlock(4, [](ProcessGroup& world) {
    if (world.rank() < 3) world.recv(Tensor(), world.rank() ^ 1);
  });
  CHECK_SAYS(error, "ranks 0 and 1 wait for each other; and rank 3 finished while rank 2");
  CHECK(error.ranks == std::vector{0, 1, 3});
}

TEST_CASE("a deadlock is found while other ranks talk on for ever, or compute past the timeout") {
  for (const bool communicates : {false, true}) {
    const Caught error = deadlock(4, [&](ProcessGroup& world) {
      const ProcessGroup pair = world.split(world.rank() / 2).value();
      if (world.rank() < 2) {
        const CommHandle dropped = pair.irecv(Tensor(), 1 - pair.rank());
        return world.elapse(1ms);
      }
      if (!communicates) world.elapse(1h);
      for (;;) pair.barrier();
    });
    CHECK(error.ranks == std::vector{0, 1});
  }
}

// The next cases call the analysis without the simulator, as a real backend does.

struct Scenario {
  explicit Scenario(int size) : world(members(0, size)) {}

  static std::shared_ptr<const std::vector<int>> members(int first, int count) {
    auto ranks = std::make_shared<std::vector<int>>(count);
    std::iota(ranks->begin(), ranks->end(), first);
    return ranks;
  }

  detail::OpenCall& add(int rank, CallKind kind, int peer = 0) {
    const detail::Signature call{.kind = kind,
                                 .number = 1,
                                 .peer = peer,
                                 .rank = rank,
                                 .group = "world",
                                 .file = "job.cpp",
                                 .line = 1};
    return reports[rank].calls.emplace_back(
        detail::OpenCall{.call = call, .members = world, .awaited = true});
  }

  Caught diagnosis() const {
    const std::optional<DeadlockError> error = detail::find_deadlock(reports);
    return error ? Caught{error->what(), error->ranks()} : Caught();
  }

  std::shared_ptr<const std::vector<int>> world;
  detail::Reports reports;
};

TEST_CASE("calls that match, are under way, or need a rank that still runs, are no deadlock") {
  Scenario scenario(5);
  scenario.add(0, CallKind::Send, 1);
  scenario.add(1, CallKind::Recv, 0);
  scenario.add(2, CallKind::Recv, 4);
  scenario.add(3, CallKind::Recv, 2).held_by = {2};
  scenario.add(2, CallKind::Recv, 3);
  CHECK(scenario.diagnosis().text == "");
  scenario.add(4, CallKind::Barrier);
  CHECK(scenario.diagnosis().ranks == std::vector{2, 4});
}

TEST_CASE("a collective in a blocked rank's queue can still meet") {
  Scenario scenario(3);
  scenario.add(0, CallKind::Barrier);
  detail::OpenCall& ahead =
      scenario.add(1, CallKind::Barrier);  // It needs only rank 2, which runs.
  ahead.channel = 1;
  ahead.members = Scenario::members(1, 2);
  ahead.awaited = false;
  scenario.add(1, CallKind::Barrier).awaited = false;
  scenario.add(1, CallKind::Recv, 0);
  CHECK(scenario.diagnosis().text == "");
}

void check_fits_screen(const Caught& report) {
  CHECK(std::ranges::count(report.text, '\n') < 24);
  CHECK(report.text.size() < std::size_t{24} * 120);
}

TEST_CASE("a report for 16,384 ranks fits a screen") {
  constexpr int kSize = 16'384;
  const auto report = [](const std::function<void(Scenario&, int)>& add) {
    Scenario scenario(kSize);
    for (int rank = 0; rank < kSize; ++rank) add(scenario, rank);
    check_fits_screen(scenario.diagnosis());
    return scenario.diagnosis();
  };
  const Caught ring = report([](Scenario& s, int r) { s.add(r, CallKind::Send, (r + 1) % kSize); });
  CHECK_SAYS(ring, "ranks 0-16382  send to rank+1");
  CHECK_SAYS(ring, "rank 16383     send to 0");
  CHECK_SAYS(ring, "cycle: rank 0 -> 1 -> 2 -> 3 -> ... -> 16383 -> 0");
  CHECK(ring.ranks.size() == kSize);

  const Caught pairs = report([](Scenario& s, int r) { s.add(r, CallKind::Recv, r ^ 1); });
  CHECK_SAYS(pairs, "in 8192 separate cycles");
  CHECK_SAYS(pairs, "ranks 0, 2, ..., 16382  recv from rank+1");

  // No two lines are alike, and the culprits' are the last.
  for (const bool one_source_line : {false, true}) {
    const Caught distinct = report([&](Scenario& s, int r) {
      detail::Signature& call = s.add(r, CallKind::Recv, r == kSize - 1 ? r - 1 : r + 1).call;
      call.shape = {r};
      if (!one_source_line) call.line = r;
    });
    CHECK_SAYS(distinct, "float32[16383]");
    CHECK_SAYS(distinct, "float32[16382]");
    CHECK(distinct.ranks == std::vector{kSize - 2, kSize - 1});
  }
}

TEST_CASE("ranks fold into ranges and strides") {
  CHECK(detail::format_ranks({3}) == "rank 3");
  CHECK(detail::format_ranks({5, 0, 2, 1, 5}) == "ranks 0-2, 5");
  CHECK(detail::format_ranks({0, 2, 3, 4}) == "ranks 0, 2-4");
  CHECK(detail::format_ranks({1, 4, 7, 10, 13, 20}) == "ranks 1, 4, ..., 13, 20");
  CHECK(detail::format_ranks({0, 2, 5, 9, 14, 20, 27}) == "ranks 0, 2, 5, 9, 14 and 2 more");
}

TEST_CASE("a mismatch shows who holds what, and blames the minority") {
  const Caught error = caught<MismatchError>([] {
    simulate(4, [](ProcessGroup& world) {
      world.barrier();
      const bool odd = world.rank() == 0;
      world.allreduce(Tensor::zeros({}).named(odd ? "loss" : "acc"), ReduceOp::Sum,
                      at(odd ? 5 : 9));
    });
  });
  CHECK(error.text == R"(mismatch: ranks disagree about the name of call #2 in group "world"
  rank 0     allreduce #2 (sum)  float32[] "loss"  job.cpp:5
  ranks 1-3  allreduce #2 (sum)  float32[] "acc"   job.cpp:9
hint: members must make a group's collectives in one order; look for a swap, or a call that only some make)");
  CHECK(error.ranks == std::vector{0});
}

TEST_CASE("a mismatch among many keeps the majority's line") {
  const Caught error = caught<MismatchError>([] {
    simulate(64, [](ProcessGroup& world) {
      world.allreduce(Tensor::zeros({std::min(world.rank(), 30)}));
    });
  });
  check_fits_screen(error);
  CHECK_SAYS(error, "ranks 30-63  allreduce #1 (sum)  float32[30]");
  CHECK(error.ranks.size() == 30);
}

TEST_CASE("long lists of rows show the first count that differs") {
  CHECK_FAILS(MismatchError, "rank 3           uneven allgather #1  rows[17] = 2",
              simulate(20, [](ProcessGroup& world) {
                Rows rows(20, 1);
                if (world.rank() == 3) ++rows[17], --rows[18];
                world.allgather(Tensor::zeros({1}), Tensor::zeros({20}), rows);
              }));
}

TEST_CASE("a transfer's mismatch gives its number between the two ranks") {
  CHECK_FAILS(MismatchError, "the dtype of their transfer #3", simulate(3, [](ProcessGroup& world) {
                for (int i = 1; i <= 3; ++i) {
                  for (int to = 1; to < 3 && world.rank() == 0; ++to) world.send(tensor({i}), to);
                  if (world.rank() > 0) world.recv(i == 3 ? tensor({0.0F}) : tensor({0}), 0);
                }
              }));
}

TEST_CASE("groups that different ranks make of different members both work") {
  const auto results = simulate(4, [](ProcessGroup& world) {
    const ProcessGroup half = world.split(world.rank() % 3 == 0 ? 0 : 1).value();
    const Tensor sum = tensor({world.rank() + 1});
    const Tensor most = sum.clone();
    half.allreduce(sum);
    half.allreduce(most, ReduceOp::Max);
    return std::pair(sum.values<int>()[0], most.values<int>()[0]);
  });
  CHECK(results == std::vector<std::pair<int, int>>{{5, 4}, {5, 3}, {5, 3}, {5, 4}});
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
