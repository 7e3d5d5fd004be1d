// Tests worlds in which only some ranks are played. The reference for time is the same program with
// all ranks played.

#include "scratch.hpp"
#include "sim/gpu/virtual_worlds.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

using Ints = std::vector<int>;

Config playing(int size, Ints ranks, const std::string& cluster = R"("h100")") {
  Config config = config_on(cluster, size);
  config.backend = "sim";
  config.device = "meta";
  config.sim.play = std::move(ranks);
  return config;
}

/// Checks that the first played rank ends when it does in the whole world.
void check_same_time(Config config, const RankMain& rank_main, double error = 1e-4) {
  const auto timed = [&](ProcessGroup& world) {
    rank_main(world);
    return static_cast<double>(world.now().count());
  };
  const double played = simulate(config, timed).front();
  const int first = std::ranges::min(std::exchange(config.sim.play, {}));
  CHECK(played > 0);
  CHECK(played == doctest::Approx(simulate(config, timed)[first]).epsilon(error));
}

constexpr const char* kSharedLinks =
    R"({"like": "h100", "ranks_per_node": 4, "nics_per_node": 1,
        "rack": {"nodes": 2, "oversubscription": 4}})";

TEST_CASE("play: the config is checked") {
  const auto start = [](const Config& config) { rankwise::run(config, [](ProcessGroup&) {}); };
  CHECK(Config::parse(playing(8, {7, 0}).to_json()).sim.play == Ints{7, 0});
  CHECK_FAILS(ConfigError, R"("sim.play[1]" is 8, but must be from 0 to 7)",
              start(playing(8, {0, 8})));
  CHECK_FAILS(ConfigError, "lists rank 3 twice", start(playing(8, {3, 1, 3})));
  Config config = playing(8, {0});
  config.sim.faults = {{.kind = Fault::Kind::Crash, .rank = 1}};
  CHECK_FAILS(ConfigError, R"(one of the ranks in "sim.play")", start(config));
  CHECK_FAILS(ConfigError, R"(needs the device "meta")",
              simulate(Config::parse(R"({"sim": {"play": [0]}})"), [](ProcessGroup&) {}));
}

TEST_CASE("play: only the played ranks run, in a world of any size") {
  const Ints ranks = simulate(playing(131'072, {131'071, 5}), [](ProcessGroup& world) {
    const Tensor one = tensor({1});
    world.allreduce(one);
    CHECK(one.to_vector<int>()[0] == 131'072);
    return world.rank();
  });
  CHECK(ranks == Ints{5, 131'071});
}

TEST_CASE("play: a collective takes the time of the whole group") {
  for (const std::string cluster : {R"("h100")", R"("ethernet")", kSharedLinks}) {
    CAPTURE(cluster);
    check_same_time(playing(16, {0, 15}, cluster), [](ProcessGroup& world) {
      for (const std::int64_t count : {4, 1 << 16, 1 << 20}) {
        const Tensor piece = gpu_floats(world, count);
        const Tensor whole = gpu_floats(world, 16 * count);
        const Tensor other = gpu_floats(world, 16 * count);
        world.allreduce(whole);
        world.allgather(piece, whole);
        world.reduce_scatter(whole, piece);
        world.broadcast(whole, 3);
        world.alltoall(whole, other);
        world.barrier();
      }
    });
  }
}

TEST_CASE("play: an uneven alltoall is timed by the played members' rows") {
  const auto uneven = [](ProcessGroup& world) {
    const std::vector<std::int64_t> rows(16, 1 << 20);
    world.alltoall(gpu_floats(world, 16 << 20), gpu_floats(world, 16 << 20), rows, rows);
  };
  check_same_time(playing(16, {3}), uneven);
  check_same_time(playing(16, {3}, kSharedLinks), uneven, 0.02);
}

TEST_CASE("play: absent groups load the links that they share with a played one") {
  check_same_time(playing(16, {5}, kSharedLinks), [](ProcessGroup& world) {
    const Mesh mesh(world, {{"dp", 4}, {"tp", 4}});
    mesh["dp"].allreduce(gpu_floats(world, 1 << 24));
    mesh["tp"].allreduce(gpu_floats(world, 1 << 24));
  });
}

TEST_CASE("play: absent members contribute the data of the first played one") {
  simulate(playing(5, {1, 3}), [](ProcessGroup& world) {
    const int own = world.rank();
    const auto reduced = [&](ReduceOp op) {
      const Tensor x = tensor({static_cast<float>(own)}).to(DType::Float16);
      world.allreduce(x, op);
      return x.to(DType::Float32).to_vector<float>()[0];
    };
    CHECK(reduced(ReduceOp::Sum) == 7);
    CHECK(reduced(ReduceOp::Max) == 3);
    CHECK(reduced(ReduceOp::Avg) == doctest::Approx(1.4).epsilon(1e-3));
    CHECK(world.allgather(tensor({own})).to_vector<int>() == Ints{1, 1, 1, 3, 1});
    CHECK(world.reduce_scatter(tensor({0, own, 0, 2 * own, 0})).to_vector<int>()[0] ==
          (own == 1 ? 7 : 14));
    const Tensor x = tensor({own});
    world.broadcast(x, 0);
    world.scatter({}, x, 4);
    world.reduce(x, ReduceOp::Sum, 2);
    world.gather(x, 0);
    CHECK(x.to_vector<int>()[0] == own);
    world.ibroadcast(x, 3).wait();
    CHECK(x.to_vector<int>()[0] == 3);
    const Tensor out = Tensor::zeros({5}, DType::Int32);
    world.alltoall(tensor({0, 10 + own, 0, 30 + own, 0}), out);
    CHECK(out.to_vector<int>() == (own == 1 ? Ints{11, 11, 11, 13, 11} : Ints{31, 31, 31, 33, 31}));
  });
}

TEST_CASE("play: uneven pieces of absent members are cut or repeated to fit") {
  simulate(playing(3, {1}), [](ProcessGroup& world) {
    const Tensor out = Tensor::full({6}, -1);
    world.allgather(tensor({7, 8}), out, {1, 2, 3});
    CHECK(out.to_vector<int>() == Ints{7, 7, 8, 7, 8, 7});
    world.gather(tensor({5}), out, {3, 1, 2}, 1);
    CHECK(out.to_vector<int>() == Ints(6, 5));
    world.alltoall(tensor({1, 2, 3}), out, {1, 2, 0}, {3, 2, 1});
    CHECK(out.to_vector<int>() == Ints{2, 3, 2, 2, 3, 2});
    world.alltoall(tensor({1}), out, {1, 0, 0}, {6, 0, 0});
    CHECK(out.to_vector<int>() == Ints(6, 0));
    world.scatter({}, out, {}, 0);
  });
}

TEST_CASE("play: groups whose members are known work, and other splits are refused") {
  simulate(playing(8, {6}), [](ProcessGroup& world) {
    const Mesh mesh(world, {{"pp", 2}, {"dp", 2}, {"tp", 2}});
    const ProcessGroup joined = mesh.join({"pp", "tp"});
    CHECK(joined.rank() == 2);
    CHECK(Ints{joined.global_rank(0), joined.global_rank(3)} == Ints{2, 7});
    CHECK(new_group(world, {7, 6, 0}).value().rank() == 1);
    CHECK_FALSE(new_group(world, {0, 1}));
  });
  CHECK_FAILS(UsageError, "colors are unknown",
              simulate(playing(8, {6}), [](ProcessGroup& world) { world.split(0); }));
  CHECK_FAILS(UsageError, "symmetric memory at", simulate(playing(8, {6}), [](ProcessGroup& world) {
                const SymmetricMemory memory(world, {4}, DType::Float32);
              }));
}

TEST_CASE("play: a ring runs at the pace of its slowest hop, whoever is played") {
  const auto ring = [](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    const Tensor in = gpu_floats(world, 1 << 22);
    const Tensor out = gpu_floats(world, 1 << 22);
    for (int step = 0; step < 3; ++step) {
      computes(stream, 1ms);
      ishift(world, in, out, 1, Ends::Wrap).wait(stream);
      world.iallreduce(gpu_floats(world, 1)).wait(stream);
    }
    stream.synchronize();
  };
  for (const Ints& ranks : {Ints{3}, Ints{0, 15}, Ints{7, 8, 9}})
    check_same_time(playing(16, ranks), ring);
  check_same_time(playing(16, {2}, kSharedLinks), ring);
}

TEST_CASE("play: a mirrored transfer brings the data that its mirror sends") {
  simulate(playing(8, {2}), [](ProcessGroup& world) {
    CHECK(exchange(world, tensor({4}), 3).to_vector<int>() == Ints{4});
    const Tensor left = tensor({0});
    const Tensor right = tensor({0, 0});
    CommHandle from_left = world.irecv(left.named("left"), 0);
    CommHandle from_right = world.irecv(right, 4);
    world.send(tensor({5}).named("own"), 4);
    world.send(tensor({6, 7}), 0);
    from_left.wait();
    from_right.wait();
    CHECK(left.to_vector<int>() == Ints{5});
    CHECK(right.to_vector<int>() == Ints{6, 7});
  });
}

TEST_CASE("play: the stages of a pipeline are no mirrors") {
  const auto pipeline = [](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    const Tensor x = gpu_floats(world, 1000);
    const Tensor y = gpu_floats(world, 1000);
    const int rank = world.rank();
    if (rank > 0) world.irecv(x, rank - 1).wait(stream);
    computes(stream, 1ms);
    if (rank < 3) {
      CommHandle sent = world.isend(x, rank + 1);
      computes(stream, 1ms);
      world.irecv(y, rank + 1).wait(stream);
    }
    if (rank > 0) world.send(y, rank - 1);
  };
  simulate(playing(4, {0, 1, 2, 3}), pipeline);
  CHECK_FAILS(UsageError, "add rank 1 ", simulate(playing(4, {0}), pipeline));
  CHECK_FAILS(UsageError, "add rank 1 ", simulate(playing(4, {2}), pipeline));
  CHECK_FAILS(UsageError, "add rank 1 ", simulate(playing(4, {0, 3}), pipeline));
  CHECK_FAILS(UsageError, "add rank 2 ", simulate(playing(4, {0, 1}), pipeline));
  CHECK_FAILS(UsageError, "add rank 3 ", simulate(playing(4, {0}), [](ProcessGroup& world) {
                CommHandle received = world.irecv(kilobytes(1), 3);
                CommHandle sent = world.isend(kilobytes(2), 1);
                while (!received.test()) {
                }
              }));
}

TEST_CASE("play: mistakes and faults are found among the played ranks") {
  const Config config = playing(1024, {2, 1000});
  CHECK_FAILS(MismatchError, "shape", simulate(config, [](ProcessGroup& world) {
                world.allreduce(kilobytes(world.rank()));
              }));
  const Caught deadlock = caught<DeadlockError>([&] {
    simulate(config, [](ProcessGroup& world) {
      world.rank() == 2 ? world.barrier() : world.recv(kilobytes(1), 2);
    });
  });
  CHECK(deadlock.ranks == Ints{2, 1000});
  CHECK_SAYS(deadlock, "(waiting for rank 1000)");

  Config faulty = playing(8, {2});
  const auto sum = [](ProcessGroup& world) {
    world.gather(kilobytes(1), 0);
    world.allreduce(kilobytes(1));
  };
  faulty.sim.faults = {{.kind = Fault::Kind::CutLink, .rank = 2, .peer = 5}};
  CHECK_FAILS(TimeoutError, "cut_link", simulate(faulty, sum));
  faulty.sim.faults = {{.kind = Fault::Kind::FlipBit, .rank = 2},
                       {.kind = Fault::Kind::Crash, .rank = 2, .at_call = 2}};
  CHECK_FAILS(PeerError, "rank 2 was lost", simulate(faulty, sum));
}

TEST_CASE("play: a trace has the played ranks, and is closed") {
  const Scratch scratch;
  Config config = playing(131'072, {70'000});
  config.trace = scratch / "run.json";
  simulate(config, [](ProcessGroup& world) { world.elapse(1ms); });
  const std::string text = contents_of(config.trace);
  CHECK(text.find(R"("succeeded":true)") != std::string::npos);
  CHECK(text.find("rank 70000") != std::string::npos);
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
