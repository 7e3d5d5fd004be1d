// Tests the text of the errors for mismatches on the simulator, and which ranks they blame.

#include "rankwise/detail/diagnosis/call_errors.hpp"

#include "fits_screen.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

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
