// Tests the optimizers and the guard on parameters with a working_value. The reference is always a
// float32 parameter on the host, whose gradient is widened first, and whose value is rounded after.

#include <cmath>
#include <rankwise/graph.hpp>
#include <rankwise/train.hpp>

#include "testing.hpp"

namespace rankwise::test {
namespace {

using train::AdamW;
using train::GradientGuard;
using train::Parameter;
using train::Parameters;
using train::Sgd;

Tensor small_numbers(std::int64_t count, int seed, float unit) {
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i)
    values[i] = unit * std::sin(static_cast<float>(3 * i + seed));
  return Tensor::from(values);
}

/// A model with master weights, beside its reference.
struct MasterModel {
  Parameters mixed;
  Parameters plain;

  /// No tensor of the parameter starts at an aligned address.
  void add(std::int64_t count, DType working, DType gradient, const Device& device,
           const std::optional<train::Part>& part = {}) {
    const auto unaligned = [&](DType dtype) {
      return Tensor::zeros({count + 1}, dtype, device).slice(1, count + 1);
    };
    const std::string name = "w" + std::to_string(mixed.size());
    plain.push_back({name, small_numbers(count, 1, 1), Tensor::zeros({count}), part});
    mixed.push_back({.name = name,
                     .value = plain.back().value.clone().to(device),
                     .gradient = unaligned(gradient),
                     .part = part,
                     .working_value = unaligned(working)});
  }

  void set_gradients(int seed, float unit = 1) const {
    for (std::size_t i = 0; i < mixed.size(); ++i) {
      const Tensor& gradient = mixed[i].gradient;
      const Tensor rounded = small_numbers(gradient.numel(), seed, unit).to(gradient.dtype());
      gradient.copy_from(rounded);
      convert(rounded, plain[i].gradient);
    }
  }

  void check_bits() const {
    for (std::size_t i = 0; i < mixed.size(); ++i) {
      const Tensor& working = mixed[i].working_value;
      INFO(to_string(working), " with a gradient of ", mixed[i].gradient.dtype());
      CHECK(same_bits(mixed[i].value.to(Device::cpu()), plain[i].value));
      CHECK(same_bits(working.to(Device::cpu()), plain[i].value.to(working.dtype())));
    }
  }
};

template <class Optimizer, class Options>
void check_master_steps(const Device& device, Options options) {
  MasterModel model;
  for (const DType working : {DType::Float16, DType::BFloat16}) {
    for (const std::int64_t count : {0, 1, 7, 1029}) {
      model.add(count, working, working, device);
      model.add(count, working, DType::Float32, device);
    }
  }
  Optimizer mixed(model.mixed, options);
  Optimizer plain(model.plain, options);
  for (int step = 1; step <= 3; ++step) {
    model.set_gradients(step);
    step == 2 ? mixed.step_if(Tensor::full({}, false).to(device)) : mixed.step();
    if (step != 2) plain.step();
    model.check_bits();
  }
}

TEST_CASE("a step of master weights has the bits of widening, stepping and rounding" *
          doctest::test_suite("backends")) {
  run(gpu_world(1), [](ProcessGroup& world) {
    for (const Device& device : {Device::cpu(), world.device()}) {
      check_master_steps<Sgd>(device, train::SgdOptions{.weight_decay = 0.1});
      check_master_steps<Sgd>(device, train::SgdOptions{.momentum = 0.9});
      check_master_steps<AdamW>(device, train::AdamWOptions{});
    }
  });
}

/// A guard does not scale padding, whose values mean nothing.
void check_bits_of_first(std::int64_t count, MasterModel model) {
  for (Parameter& parameter : model.plain) parameter.value = parameter.value.slice(0, count);
  for (Parameter& parameter : model.mixed) {
    parameter.value = parameter.value.slice(0, count);
    parameter.working_value = parameter.working_value.slice(0, count);
  }
  model.check_bits();
}

TEST_CASE("a guard loses no small gradient of 16 bits, in shards made by hand" *
          doctest::test_suite("backends")) {
  run(gpu_world(2), [](ProcessGroup& world) {
    for (const Device& device : {Device::cpu(), world.device()}) {
      // The second shard ends in padding.
      const train::Part part{.whole = {9}, .first = 5 * world.rank()};
      MasterModel model;
      model.add(5, DType::Float16, DType::Float16, device, part);
      model.add(5, DType::BFloat16, DType::BFloat16, device, part);
      model.add(5, DType::Float16, DType::Float32, device, part);
      const train::GuardOptions options{.max_norm = 1e-8, .loss_scale = 65536};
      GradientGuard guard(world, model.mixed, options);
      GradientGuard plain_guard(world, model.plain, options);
      Sgd mixed(model.mixed, {.learning_rate = 1e7});
      Sgd plain(model.plain, {.learning_rate = 1e7});
      // Unscaled, the first two are below the smallest float16. The third overflows.
      for (const float unit : {1e-4F, 1e-3F, INFINITY, 1.0F}) {
        const Tensor before = model.plain[0].value.clone();
        model.set_gradients(1 + world.rank(), unit);
        mixed.step_if(guard.admit_on_stream());
        if (plain_guard.admit()) plain.step();
        CHECK(same_bits(before, model.plain[0].value) == std::isinf(unit));
        if (!std::isinf(unit)) CHECK(guard.norm() == plain_guard.norm());
        check_bits_of_first(5 - world.rank(), model);
      }
    }
  });
}

TEST_CASE("a guard's factor serves one step, and the next admit replaces it") {
  simulate(1, [](ProcessGroup& world) {
    MasterModel model;
    model.add(4, DType::Float16, DType::Float16, Device::cpu());
    Sgd mixed(model.mixed);
    Sgd plain(model.plain);
    GradientGuard guard(world, model.mixed, {.loss_scale = 8});
    GradientGuard plain_guard(world, model.plain, {.loss_scale = 8});
    for (const int admits : {1, 0, 2}) {
      model.set_gradients(9);
      for (int i = 0; i < admits; ++i) {
        model.set_gradients(i);
        CHECK((guard.admit() && plain_guard.admit()));
      }
      mixed.step();
      plain.step();
      model.check_bits();
    }
  });
}

TEST_CASE("a graph replays a guarded step of master weights") {
  for (const char* backend : {"sim-virtual", "nccl"}) {
    run(world_of(backend, 1), [](ProcessGroup& world) {
      const Stream stream = Stream::create(world.device());
      const StreamScope scope(stream);
      MasterModel model;
      model.add(9, DType::Float16, DType::Float16, world.device());
      const train::GuardOptions options{.max_norm = 1, .loss_scale = 4, .growth_interval = 1};
      GradientGuard guard(world, model.mixed, options);
      GradientGuard plain_guard(world, model.plain, options);
      AdamW mixed(model.mixed);
      AdamW plain(model.plain);
      const auto queue_step = [&] { mixed.step_if(guard.admit_on_stream()); };
      Graph graph;
      for (int step = 0; step < 4; ++step) {
        if (step == 1) graph = Graph::capture(stream, queue_step);
        model.set_gradients(step, 10);
        step == 0 ? queue_step() : graph.launch(stream);
        if (plain_guard.admit()) plain.step();
        model.check_bits();
      }
    });
  }
}

TEST_CASE("a guard refuses a 16-bit gradient whose factor would be lost") {
  simulate(1, [](ProcessGroup& world) {
    MasterModel model;
    model.add(4, DType::BFloat16, DType::BFloat16, Device::cpu());
    CHECK(GradientGuard(world, model.mixed).admit());
    GradientGuard guard(world, model.mixed, {.max_norm = 1});
    CHECK_FAILS(UsageError, "no Sgd or AdamW holds that gradient", (void)guard.admit());
    const Sgd optimizer(model.mixed);
    CHECK(guard.admit());
    CHECK_FAILS(UsageError, "another guard",
                (void)GradientGuard(world, model.mixed, {.loss_scale = 2}).admit());
    guard = GradientGuard(world, model.mixed, {.max_norm = 2});
    CHECK(guard.admit());
  });
}

TEST_CASE("replicas whose optimizers get different factors drift apart") {
  const auto program = [](bool whole_model) {
    Config config = world_of("sim", 2);
    config.sim.strict = true;
    simulate(config, [&](ProcessGroup& world) {
      MasterModel model;
      model.add(6, DType::BFloat16, DType::BFloat16, Device::cpu());
      model.add(6 + world.rank(), DType::BFloat16, DType::BFloat16, Device::cpu());
      model.mixed[1].name = "expert " + std::to_string(world.rank());
      GradientGuard guard(whole_model ? world : *world.split(world.rank()), model.mixed,
                          {.max_norm = 0.5});
      Sgd optimizer(model.mixed);
      for (int step = 1; step <= 3; ++step) {
        world.allreduce(Tensor::zeros({4}));
        model.set_gradients(step);
        if (guard.admit()) optimizer.step();
      }
    });
  };
  CHECK_FAILS(TrainingError, "scaled by different factors", program(false));
  CHECK_NOTHROW(program(true));
}

TEST_CASE("a step races with a call that still sends the working value") {
  for (const char* backend : {"sim", "sim-virtual"}) {
    CHECK_FAILS(RaceError, "Sgd::step", run(world_of(backend, 2), [](ProcessGroup& world) {
                  MasterModel model;
                  model.add(4, DType::BFloat16, DType::Float32, world.device());
                  Sgd optimizer(model.mixed);
                  const Tensor all = Tensor::zeros({8}, DType::BFloat16, world.device());
                  const CommHandle handle = world.iallgather(model.mixed[0].working_value, all);
                  optimizer.step();
                }));
  }
}

TEST_CASE("a working value that does not fit its master is refused") {
  const Tensor floats = Tensor::zeros({4});
  const Tensor halves = Tensor::zeros({4}, DType::Float16);
  const auto refusal = [](const Tensor& value, const Tensor& gradient, const Tensor& working) {
    return caught<UsageError>([&] {
      AdamW({{.name = "w", .value = value, .gradient = gradient, .working_value = working}});
    });
  };
  CHECK_SAYS(refusal(halves, halves.clone(), {}), "DataParallelOptions::master_weights");
  CHECK_SAYS(refusal(halves, halves.clone(), {}), "working_value");
  CHECK_SAYS(refusal(floats, halves, {}), "needs the 16-bit weights as the working_value");
  CHECK_SAYS(refusal(floats, halves.to(DType::BFloat16), halves), "its gradient is bfloat16[4]");
  CHECK_SAYS(refusal(floats, halves, floats.clone()), "the second float16 or bfloat16");
  CHECK_SAYS(refusal(floats.to(DType::Float64), halves, halves.clone()), "must be float32");
  CHECK_SAYS(refusal(floats, {}, halves.slice(0, 0)), "one shape and device");
  CHECK_SAYS(refusal(floats, halves, halves.to(Device::meta())), "one shape and device");
  CHECK_SAYS(refusal(floats, halves, halves), "must not share memory");
  const void* fixed = halves.data();
  CHECK_SAYS(
      refusal(floats, floats.clone(), Tensor::wrap(fixed, {4}, DType::Float16, Device::cpu())),
      "const memory");
  const Tensor eighths = floats.to(DType::Float8E4M3);
  CHECK_SAYS(refusal(eighths, eighths.clone(), {}), "8-bit floats cannot be trained");
}

}  // namespace
}  // namespace rankwise::test
