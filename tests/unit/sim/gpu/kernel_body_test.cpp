// Tests Stream::launch() and for_each(), and what the body of a virtual GPU's kernel may do.

#include <thread>

#include "virtual_worlds.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

void with_body_values(const std::function<void(const Stream&, const Tensor&, const Tensor&)>& f) {
  rankwise::run(slow_gpus(1, "virtual"), [&](ProcessGroup& world) {
    f(Stream::create(world.device()), tensor({1, 2, 3, 4}).to(world.device()).named("x"),
      tensor({0, 0, 0, 0}).to(world.device()).named("y"));
  });
}

TEST_CASE("a body runs at once, except without values") {
  for (const std::string device : {"cpu", "virtual", "meta"}) {
    rankwise::run(slow_gpus(1, device), [&](ProcessGroup& world) {
      const Stream stream = Stream::current(world.device());
      const Tensor x = Tensor::zeros({3}, DType::Int64, world.device());
      bool ran = false;
      stream.launch({}, [&] { ran = true; });
      CHECK(ran == (device != "meta"));
      auto* out = static_cast<std::int64_t*>(x.data());
      for_each(stream, {.writes = {x}}, 3, [out](std::int64_t i) { out[i] = i + 1; });
      using Values = std::vector<std::int64_t>;
      CHECK(x.to_vector<std::int64_t>() == (ran ? Values{1, 2, 3} : Values{0, 0, 0}));
    });
  }
}

TEST_CASE("the host runs no body whose tensors have only shapes") {
  bool ran = false;
  Stream().launch({.writes = {Tensor::zeros({4}, DType::Float32, Device::meta())}},
                  [&] { ran = true; });
  CHECK_FALSE(ran);
}

TEST_CASE("the host cannot use a virtual GPU's elements") {
  on_both_gpus(1, [](ProcessGroup& world) {
    CHECK_FAILS(UsageError, "has no elements on the host, which asks for them at kernel_body_test",
                gpu_floats(world, 4).values<float>());
  });
}

TEST_CASE("a body may use only what its kernel declares") {
  with_body_values([](const Stream& stream, const Tensor& x, const Tensor& y) {
    stream.launch({"halves", {x.slice(0, 2), x.slice(2, 4)}, {y}},
                  [&] { y.values<int>()[0] = x.values<int>()[3]; });
    CHECK_FAILS(UsageError, "the body of the kernel \"k\" at job.cpp:1 uses int32[4] \"y\" at",
                stream.launch({"k", {x}}, [&] { y.values<const int>(); }, at(1)));
    CHECK_FAILS(UsageError, "does not declare all of it",
                stream.launch({"k", {x.slice(0, 3)}}, [&] { x.values<const int>(); }));
    CHECK_FAILS(UsageError, "does not declare all of it",
                stream.launch({"k", {x}}, [&] { y.copy_from(x); }));
    stream.synchronize();
    CHECK(y.to_vector<int>() == std::vector{4, 0, 0, 0});
  });
}

TEST_CASE("a body must not change what it declares as read") {
  with_body_values([](const Stream& stream, const Tensor& x, const Tensor& /*y*/) {
    const auto bump = [raw = static_cast<int*>(x.data())] { ++raw[1]; };
    CHECK_FAILS(UsageError, "\"k\" at job.cpp:1 changed int32[4] \"x\"",
                stream.launch({"k", {x}}, bump, at(1)));
    CHECK_FAILS(UsageError, "changed", stream.launch({"k", {x}, {x.slice(2, 4)}}, bump));
    CHECK_NOTHROW(stream.launch({"k", {x}, {x.slice(1, 2)}}, bump));
  });
}

TEST_CASE("a body may copy, allocate and use threads, but not wait or queue elsewhere") {
  with_body_values([](const Stream& stream, const Tensor& x, const Tensor& y) {
    const Kernel kernel{"k", {x}, {y}};
    stream.launch(kernel, [&] {
      fold(std::array{x, x.clone()}, y, ReduceOp::Sum);
      std::jthread([&] { ++y.values<int>()[0]; }).join();
      CHECK(y.to_vector<int>() == std::vector{3, 4, 6, 8});
    });
    const Stream other = Stream::create(stream.device());
    CHECK_FAILS(UsageError, "within the body", stream.launch(kernel, [&] { other.synchronize(); }));
    CHECK_FAILS(UsageError, "within the body",
                stream.launch(kernel, [&] { other.launch({}, {}); }));
  });
}

TEST_CASE("a tensor that a body makes counts as written by it") {
  with_body_values([](const Stream& stream, const Tensor& x, const Tensor& /*y*/) {
    Tensor made;
    stream.launch({"k", {x}}, [&] { made = x.clone(at(1)); });
    CHECK_FAILS(RaceError, "the body that made it at job.cpp:1", made.to_vector<int>());
  });
}

TEST_CASE("neither a body nor a callback may wait for other ranks") {
  Config config = slow_gpus(2, "virtual");
  CHECK_FAILS(UsageError, "the barrier at job.cpp:1 is used within the body",
              simulate(config, [](ProcessGroup& world) {
                Stream::current(world.device()).launch({}, [&] { world.barrier(at(1)); });
              }));
  std::array<Tensor, 2> tensors;
  config.on_event = [&](const TraceEvent& event) { tensors.at(event.rank).to_vector<float>(); };
  CHECK_FAILS(PeerError, "uses a virtual GPU within the config's on_event",
              simulate(config, [&](ProcessGroup& world) {
                world.allreduce(tensors.at(world.rank()) = gpu_floats(world, 1));
              }));
}

TEST_CASE("a body that launches a CUDA kernel does not pass for one that computes") {
  with_body_values([](const Stream& stream, const Tensor& x, const Tensor& y) {
    const Kernel kernel{"k", {x}, {y}};
    CHECK_NOTHROW(stream.launch(kernel, [] {}));
    CHECK_FAILS(UsageError, "cannot run CUDA kernels",
                stream.launch(kernel, [&] { CHECK(stream.native() == nullptr); }));
    CHECK_FAILS(UsageError, "cannot run CUDA kernels", stream.launch(kernel, [] {}));
    CHECK_NOTHROW(stream.launch(kernel, [&] { y.values<int>()[0] = 0; }));
    CHECK_NOTHROW(stream.launch(kernel, [&] { ++*static_cast<int*>(y.data()); }));
  });
}

TEST_CASE("a kernel's declaration is checked") {
  with_body_values([](const Stream& stream, const Tensor& x, const Tensor& /*y*/) {
    CHECK_FAILS(UsageError, "its stream is on virtual:0, but int32[1] is on cpu",
                stream.launch({"k", {tensor({1})}}, {}));
    CHECK_FAILS(UsageError, "its stream is on cpu", Stream().launch({"k", {x}}, {}));
    CHECK_FAILS(UsageError, "longer than the 100 years", stream.launch({.flops = 1e30}, {}));
    CHECK_FAILS(UsageError, "its flops are -1", stream.launch({.flops = -1}, {}));
    CHECK_FAILS(UsageError, "its time is -1 ns", stream.launch({.time = -1ns}, {}));
    const Tensor constant =
        Tensor::wrap(static_cast<const int*>(x.data()), {4}, DType::Int32, x.device());
    CHECK_FAILS(UsageError, "wraps const memory", stream.launch({.writes = {constant}}, {}));
  });
}

TEST_CASE("a kernel on the host races with a call in flight") {
  CHECK_FAILS(RaceError, "reader at job.cpp:1", simulate(2, [](ProcessGroup& world) {
                const Tensor x = kilobytes(1);
                const CommHandle sum = world.iallreduce(x);
                reads(Stream(), x, 1);
              }));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
