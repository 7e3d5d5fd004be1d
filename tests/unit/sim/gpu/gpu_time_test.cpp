// Tests the clock of a virtual GPU. In these worlds an allreduce of 1000 bytes between two ranks
// takes 3 ms, and a transfer takes 2 ms.

#include "rankwise/detail/kernel_cost.hpp"
#include "scratch.hpp"
#include "virtual_worlds.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

TEST_CASE("a stream runs its kernels in order, streams overlap, and the host runs ahead") {
  on_both_gpus(1, [](ProcessGroup& world) {
    const Stream a = Stream::create(world.device());
    const Stream b = Stream::create(world.device());
    computes(a, 2ms);
    computes(a, 3ms);
    computes(b, 4ms);
    CHECK(world.now() == 0ms);
    b.synchronize();
    CHECK(world.now() == 4ms);
    waits_for(b, a);
    computes(b, 1ms);
    world.elapse(10ms);
    computes(a, 1ms);  // It cannot start before the host has queued it.
    b.synchronize();
    CHECK(world.now() == 14ms);
    a.synchronize();
    CHECK(world.now() == 15ms);
  });
}

TEST_CASE("a kernel without a stated time follows the roofline") {
  on_both_gpus(1, [](ProcessGroup& world) {
    const auto time_of = [&](const Kernel& kernel) {
      const auto start = world.now();
      Stream::current(world.device()).launch(kernel, {});
      Stream::current(world.device()).synchronize();
      return world.now() - start;
    };
    const Tensor floats = gpu_floats(world, 250);
    const Tensor halves = Tensor::zeros({500}, DType::BFloat16, world.device());
    const Tensor bytes = Tensor::zeros({1000}, DType::UInt8, world.device());
    CHECK(time_of({.reads = {floats}, .writes = {halves}, .flops = 1000}) == 2ms);
    CHECK(time_of({.reads = {floats}, .writes = {halves}, .flops = 12000}) == 12ms);
    CHECK(time_of({.reads = {halves}, .writes = {floats}, .flops = 12000}) == 3ms);
    CHECK(time_of({.writes = {bytes}, .flops = 12000}) == 12ms);
    CHECK(time_of({}) == 0ms);
  });
}

TEST_CASE("a kernel that says what it computes takes the time that the model has for that") {
  Config config = config_on(R"("h100")", 1);
  config.device = "meta";
  simulate(config, [&](ProcessGroup& world) {
    const Tensor x = Tensor::zeros({1 << 26}, DType::BFloat16, world.device());
    const auto check = [&](const decltype(Kernel::computes)& computes, const sim::Workload& work) {
      const auto start = world.now();
      Stream::current(world.device()).launch({.writes = {x}, .computes = computes}, {});
      Stream::current(world.device()).synchronize();
      CHECK(
          static_cast<double>((world.now() - start).count()) ==
          doctest::Approx(1e9 * sim::KernelModel(config.sim.cluster).seconds(work)).epsilon(1e-3));
    };
    using Kind = sim::MemoryBound::Kind;
    check(Kernel::Product{4096, 50257, 768},
          sim::MatrixProduct{.m = 4096, .n = 50257, .k = 768, .alignment = 8});
    check(Kernel::Attention{8, 12, 1024, 2048, 64, true, false},
          sim::Attention{8, 12, 12, 1024, 2048, 64, true, false});
    check(Kernel::Normalization(), sim::MemoryBound{1 << 27, Kind::Normalization});
    check(Kernel::Softmax(), sim::MemoryBound{1 << 27, Kind::Softmax});
    check(Kernel::Product{768, 768, 0}, sim::MemoryBound{1 << 27});
    CHECK_FAILS(UsageError, "a size of -1", check(Kernel::Product{1, -1, 1}, {}));
  });
}

TEST_CASE("a call starts when all members' streams reach it, and no host waits for that") {
  on_both_gpus(2, [](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    const Tensor x = tensor({1.0F}).to(world.device());
    const Tensor big = gpu_floats(world, 250);
    if (world.rank() == 1) {
      computes(stream, 20ms);
      stream.synchronize();
      computes(stream, 10ms);
    }
    world.iallreduce(big).wait(stream);
    stream.launch({.writes = {big}, .time = 1ms}, [&] { big.values<float>()[0] = 1; });
    CHECK(world.now() == world.rank() * 20ms);
    // Rank 0 queues this at its own time, although its thread had to wait for rank 1.
    const Stream other = Stream::create(world.device());
    computes(other, 5ms);
    other.synchronize();
    CHECK(world.now() == world.rank() * 20ms + 5ms);
    stream.synchronize();
    CHECK(world.now() == 34ms);
  });
}

TEST_CASE("a barrier waits for no GPU") {
  on_both_gpus(2, [](ProcessGroup& world) {
    computes(Stream::current(world.device()), 20ms);
    world.iallreduce(gpu_floats(world, 250)).wait(Stream::current(world.device()));
    world.barrier();
    CHECK(world.now() < 20ms);
  });
}

TEST_CASE("calls that a held rank makes afterwards get their own early times") {
  on_both_gpus(3, [](ProcessGroup& world) {
    const Tensor x = gpu_floats(world, 250);
    const Tensor y = gpu_floats(world, 250);
    if (world.rank() == 0) {
      world.irecv(x, 1).wait(Stream::create(world.device()));
      world.send(y, 2);
    } else if (world.rank() == 1) {
      world.elapse(100ms);
      world.send(x, 0);
    } else {
      world.recv(y, 0);
    }
    CHECK(world.now() == (world.rank() == 1 ? 102ms : 2ms));
  });
}

TEST_CASE("overlap that is written with events takes the same time on every device") {
  for (const std::string device : {"cpu", "virtual", "meta"}) {
    CAPTURE(device);
    rankwise::run(slow_gpus(2, device), [&](ProcessGroup& world) {
      const Stream stream = Stream::create(world.device());
      const std::array buffers{gpu_floats(world, 250), gpu_floats(world, 250)};
      const std::array filled{Event::create(world.device()), Event::create(world.device())};
      const std::array used{Event::create(world.device()), Event::create(world.device())};
      world.iallreduce(buffers[0]).record(filled[0]);
      for (int layer = 0; layer < 4; ++layer) {
        const int own = layer % 2;
        if (layer < 3)
          world.after(used.at(1 - own)).iallreduce(buffers.at(1 - own)).record(filled.at(1 - own));
        stream.wait(filled.at(own));
        device == "cpu" ? world.elapse(4ms)
                        : stream.launch({.reads = {buffers.at(own)}, .time = 4ms}, {});
        used.at(own).record(stream);
      }
      stream.synchronize();
      CHECK(world.now() == 3ms + 4 * 4ms);
    });
  }
}

TEST_CASE("on the host, record() brings the data, and leaves the time to the event") {
  rankwise::run(slow_cluster(2), [](ProcessGroup& world) {
    const ProcessGroup other = world.split(0).value();
    const Event event = Event::create(Device::cpu());
    const Tensor x = Tensor::full({250}, 1.0F);
    const auto start = world.now();
    CommHandle first = world.iallreduce(x);
    first.record(event);
    CHECK(x.values<float>()[0] == 2);
    CommHandle second = other.after(event).iallreduce(x);
    CHECK(world.now() == start);
    CHECK(first.test());
    CHECK(world.now() == start + 3ms);
    second.record(event);
    CHECK(event.done());
    CHECK(world.now() == start + 6ms);
    CHECK(x.values<float>()[0] == 4);
  });
}

TEST_CASE("calls that host events record still share their links") {
  const auto time_with = [](bool events) {
    return simulate(slow_cluster(2), [&](ProcessGroup& world) {
      const ProcessGroup other = world.split(0).value();
      const Event event = Event::create(Device::cpu());
      CommHandle first = world.iallreduce(kilobytes(10));
      if (events) first.record(event);
      other.allreduce(kilobytes(10));
      first.wait();
      return world.now();
    });
  };
  CHECK(time_with(true) == time_with(false));
}

TEST_CASE("a loop that polls ends when the work does") {
  on_both_gpus(2, [](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    const Event event = Event::create(world.device());
    computes(stream, 5ms);
    event.record(stream);
    CommHandle sum = world.iallreduce(gpu_floats(world, 250));
    while (!sum.test() && !event.done()) computes(Stream::create(world.device()), 0ms);
    CHECK(world.now() == 5ms);
    sum.record(event);
    while (!event.done()) CHECK(world.now() < 8ms);
    CHECK(world.now() == 8ms);
  });
}

TEST_CASE("the host's lead over its calls is bounded, and costs the GPU no time") {
  on_both_gpus(2, [](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    for (int i = 0; i < 300; ++i) world.iallreduce(gpu_floats(world, 250)).wait(stream);
    CHECK(world.now() == (300 - 257) * 3ms);
    stream.synchronize();
    CHECK(world.now() == 300 * 3ms);
  });
}

TEST_CASE("the host is at most 1024 launches ahead of a stream, which costs the GPU no time") {
  on_both_gpus(2, [](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    if (world.rank() == 1) world.elapse(7ms);
    world.iallreduce(gpu_floats(world, 250)).wait(stream);
    for (int i = 0; i < 1024; ++i) computes(stream, 1ms);
    CHECK(world.now() == world.rank() * 7ms);
    for (int launched = 1025; launched <= 1100; ++launched) {
      computes(stream, 1ms);
      const auto ahead = launched - (world.now() - 10ms) / 1ms;
      CHECK((ahead > 1024 - 32 && ahead <= 1024));
    }
    stream.synchronize();
    CHECK(world.now() == 1110ms);
  });
}

TEST_CASE("a graph is one launch, however many kernels it has") {
  rankwise::run(slow_gpus(1, "meta"), [](ProcessGroup& world) {
    const Stream stream = Stream::create(world.device());
    const Graph graph = Graph::capture(stream, [&] {
      for (int i = 0; i < 1100; ++i) computes(stream, 1ms);
    });
    graph.launch(stream);
    CHECK(world.now() == 0ms);
    stream.synchronize();
    CHECK(world.now() == 1100ms);
  });
}

/// Returns a world in which a kernel runs at half speed while a call moves data. An allreduce of
/// 4000 bytes waits 2 ms for its latency there, and then moves data for 4 ms.
Config halved_by_calls(const std::string& device) {
  Config config = slow_gpus(2, device);
  config.sim.cluster.gpu.tuning["overlap_slowdown"] = 1;
  return config;
}

TEST_CASE("a kernel is slower for as long as a call of its GPU moves data") {
  Config played = halved_by_calls("meta");
  played.sim.play = {1};
  for (const Config& config : {halved_by_calls("virtual"), halved_by_calls("meta"), played}) {
    rankwise::run(config, [](ProcessGroup& world) {
      const Stream stream = Stream::create(world.device());
      const Event first = Event::create(world.device());
      // The host makes the call after it has queued the kernels that the call overlaps.
      computes(stream, 3ms);
      first.record(stream);
      computes(stream, 7ms);
      world.iallreduce(gpu_floats(world, 1000)).wait(Stream::current(world.device()));
      first.synchronize();
      CHECK(world.now() == 4ms);
      stream.synchronize();
      CHECK(world.now() == 12ms);

      computes(stream, 10ms);
      world.allreduce(kilobytes(4));  // The host's tensors do not pass through the GPU.
      stream.synchronize();
      CHECK(world.now() == 22ms);
    });
  }
}

TEST_CASE("polls, later calls and the end of a rank see a slowed kernel's true end") {
  Config config = halved_by_calls("meta");
  std::chrono::nanoseconds last_end{};
  config.on_event = [&](const TraceEvent& event) {
    if (event.kind == TraceEvent::Kind::Kernel)
      last_end = std::max(last_end, event.time + event.duration);
  };
  rankwise::run(config, [](ProcessGroup& world) {
    const Stream stream = Stream::create(world.device());
    const Stream current = Stream::current(world.device());
    const Event event = Event::create(world.device());
    computes(stream, 5ms);
    event.record(stream);
    world.iallreduce(gpu_floats(world, 1000)).wait(current);
    world.after(event).iallreduce(gpu_floats(world, 1000)).wait(current);
    world.elapse(5ms);
    CHECK_FALSE(event.done());
    while (!event.done()) CHECK(world.now() < 7ms);
    CHECK(world.now() == 7ms);
    computes(stream, 20ms);
    current.synchronize();
    CHECK(world.now() == 13ms);
  });
  CHECK(last_end == 29ms);
}

TEST_CASE("a crash ends a wait for a slowed kernel") {
  Config config = halved_by_calls("meta");
  config.sim.faults = {{.kind = Fault::Kind::Crash, .rank = 1, .at_time = 3ms}};
  CHECK_FAILS(PeerError, "rank 1 was lost", simulate(config, [](ProcessGroup& world) {
                const Stream stream = Stream::create(world.device());
                computes(stream, 10ms);
                world.iallreduce(gpu_floats(world, 1000)).wait(Stream::current(world.device()));
                stream.synchronize();
              }));
}

TEST_CASE("one test of each of several events takes no time") {
  on_both_gpus(1, [](ProcessGroup& world) {
    computes(Stream::current(world.device()), 5ms);
    for (int i = 0; i < 6; ++i) {
      const Event event = Event::create(world.device());
      event.record(Stream::current(world.device()));
      CHECK_FALSE(event.done());
    }
  });
}

TEST_CASE("a host that runs ahead of a slower one does not time out") {
  Config config = slow_gpus(2, "meta");
  config.timeout = 100ms;
  rankwise::run(config, [](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    for (int step = 0; step < 10; ++step) {
      computes(stream, 47ms);
      world.iallreduce(gpu_floats(world, 250)).wait(stream);
      if (world.rank() == 0) stream.synchronize();
    }
    stream.synchronize();
    CHECK(world.now() == 500ms);
  });
}

TEST_CASE("a fault that begins at a call spares the work that the host has queued before") {
  Config config = slow_gpus(2, "virtual");
  const auto steps = [](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    const Tensor x = Tensor::zeros({250}, DType::Int32, world.device());
    for (int step = 0; step < 4; ++step) {
      computes(stream, 7ms);
      world.iallreduce(x).wait(stream);
    }
    const int first = x.to_vector<int>()[0];
    return std::pair(world.now(), first);
  };
  config.sim.faults = {{.kind = Fault::Kind::SlowRank, .rank = 1, .at_call = 3, .factor = 2}};
  CHECK(simulate(config, steps).front().first == 47ms);
  config.sim.faults = {{.kind = Fault::Kind::FlipBit, .rank = 1, .at_time = 25ms}};
  CHECK(simulate(config, steps).front().second == 1);
}

TEST_CASE("faults apply to kernels") {
  Config config = slow_gpus(2, "meta");
  const auto step = [](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    computes(stream, 10ms);
    world.iallreduce(gpu_floats(world, 250)).wait(stream);
    stream.synchronize();
    return world.now();
  };
  config.sim.faults = {{.kind = Fault::Kind::SlowRank, .rank = 1, .factor = 3}};
  CHECK(simulate(config, step).front() == 33ms);
  config.sim.faults = {{.kind = Fault::Kind::Crash, .rank = 1, .at_time = 5ms}};
  CHECK_FAILS(PeerError, "rank 1 was lost", simulate(config, step));
  config.sim.faults = {{.kind = Fault::Kind::Stall, .rank = 1, .at_time = 5ms}};
  CHECK(caught<TimeoutError>([&] { simulate(config, step); }).ranks == std::vector{1});
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
