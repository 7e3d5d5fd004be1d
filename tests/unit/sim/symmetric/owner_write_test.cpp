// Tests the RaceErrors for gets and puts on symmetric memory that its owner writes on the host.

#include "heap.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

using Synchronise = std::function<void(ProcessGroup&, const SymmetricMemory&)>;

void no_calls(ProcessGroup& /*unused*/, const SymmetricMemory& /*unused*/) {}

/// Returns calls by which `from` lets `to` know how far it has come.
Synchronise signal_between(int from, int to) {
  return [=](ProcessGroup& world, const SymmetricMemory& memory) {
    if (world.rank() == from) memory.signal(to);
    if (world.rank() == to) memory.wait(from);
  };
}

/// Rank 0 writes element 1 of its copy, rank 1 gets it, and rank 0 writes it again.
void write_get_write(const Synchronise& before_get, const Synchronise& after_get,
                     std::chrono::nanoseconds owner_delay = {}) {
  simulate(3, [&](ProcessGroup& world) {
    const SymmetricMemory memory(world, {4}, DType::Int32);
    const std::span own = memory.tensor().values<int>();
    if (world.rank() == 0) own[1] = 7;
    before_get(world, memory);
    const Tensor got = tensor({0, 0});
    if (world.rank() == 1) memory.get(got, 0, 0, at(5));
    if (world.rank() == 1) CHECK(got.to_vector<int>() == std::vector{0, 7});
    if (world.rank() == 0) world.elapse(owner_delay);
    if (world.rank() == 0) own[2] = 9;  // Nobody gets this one.
    after_get(world, memory);
    if (world.rank() == 0) own[1] = 8;
  });
}

TEST_CASE("a get that nothing puts after the owner's write is a race") {
  const Caught error = caught<RaceError>([] { write_get_write(no_calls, signal_between(1, 0)); });
  CHECK_SAYS(error, "rank 1 gets element 1 of rank 0's symmetric memory");
  CHECK_SAYS(error, "job.cpp:5");
  CHECK(error.ranks == std::vector{0, 1});
  CHECK_THROWS_AS(write_get_write(signal_between(2, 1), signal_between(1, 0)), RaceError);
  const auto unawaited_signal = [](ProcessGroup& world, const SymmetricMemory& memory) {
    if (world.rank() == 0) memory.signal(1);
    if (world.rank() == 1) world.elapse(1s);
  };
  CHECK_THROWS_AS(write_get_write(unawaited_signal, signal_between(1, 0)), RaceError);
}

TEST_CASE("a write that nothing puts after a peer's get is a race, however late it comes") {
  CHECK_FAILS(RaceError, "job.cpp:5", write_get_write(signal_between(0, 1), no_calls));
  CHECK_FAILS(RaceError, "job.cpp:5",
              write_get_write(signal_between(0, 1), signal_between(0, 2), 1s));
}

TEST_CASE("signals, barriers and transfers put a get in order, also by way of a third rank") {
  const auto barrier = [](ProcessGroup& world, const SymmetricMemory&) { world.barrier(); };
  const auto relayed = [](ProcessGroup& world, const SymmetricMemory& memory) {
    if (world.rank() == 0) world.isend(tensor({1}), 2).wait();
    if (world.rank() == 2) world.recv(tensor({0}), 0);
    signal_between(2, 1)(world, memory);
  };
  write_get_write(signal_between(0, 1), signal_between(1, 0));
  write_get_write(barrier, barrier);
  write_get_write(relayed, signal_between(1, 0));
}

/// Rank 0 fills its copy, rank 1 puts a value into it, and rank 0 then adds to that value.
void write_put_write(const Synchronise& before_put, const Synchronise& after_put,
                     std::chrono::nanoseconds owner_delay = {}) {
  simulate(2, [&](ProcessGroup& world) {
    const SymmetricMemory memory(world, {2}, DType::Int32);
    const std::span own = memory.tensor().values<int>();
    if (world.rank() == 0) own[1] = -1;
    before_put(world, memory);
    if (world.rank() == 1) memory.put(tensor({7}), 0, 1, at(6));
    if (world.rank() == 0) world.elapse(owner_delay);
    if (world.rank() == 0) own[0] = 9;  // Nobody puts this one.
    after_put(world, memory);
    if (world.rank() == 0) ++own[1];
    world.barrier();
    if (world.rank() == 0) CHECK(own[1] == 8);
  });
}

TEST_CASE("a put races with its owner's write, unless signals put the two in order") {
  write_put_write(signal_between(0, 1), signal_between(1, 0));
  const Caught error = caught<RaceError>([] { write_put_write(no_calls, signal_between(1, 0)); });
  CHECK_SAYS(error, "rank 1 puts element 1 of rank 0's symmetric memory");
  CHECK_SAYS(error, "job.cpp:6");
  CHECK_FAILS(RaceError, "job.cpp:6", write_put_write(signal_between(0, 1), no_calls, 1s));
}

TEST_CASE("the check of the owners' writes keeps no growing record of gets or of signals") {
  const auto read_many_ranges = [](ProcessGroup& world) {
    const SymmetricMemory memory(world, {4096}, DType::Int32);
    const std::size_t before = heap_bytes();
    for (int i = 0; i < 4096 && world.rank() == 1; ++i) memory.get(tensor({0}), 0, i);
    if (world.rank() == 1) CHECK(heap_bytes() < before + 800'000);
    signal_between(1, 0)(world, memory);
    if (world.rank() == 1) memory.get(tensor({0}), 0, 7, at(5));
    if (world.rank() == 0) world.elapse(1s);
    if (world.rank() == 0) memory.tensor().values<int>()[7] = 1;
  };
  CHECK_FAILS(RaceError, "job.cpp:5", simulate(2, read_many_ranges));

  simulate(1, [](ProcessGroup& world) {
    const std::size_t before = heap_bytes();
    for (int i = 0; i < 500; ++i) SymmetricMemory(world, {1}).signal(0);
    CHECK(heap_bytes() < before + 100'000);
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
