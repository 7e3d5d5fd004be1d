// Tests whole steps that are queued ahead of the GPU or captured into a graph, under each kind of
// parallelism: their bits, that the host does not wait, and what a failed call leaves behind.

#include <rankwise/detail/group/gpu_calls.hpp>

#include "scratch.hpp"
#include "testing.hpp"
#include "train/queued_model.hpp"
#include "train/scalars.hpp"

namespace rankwise::test {
namespace {

const std::vector<Layout>& queued_layouts() {
  static const std::vector<Layout> layouts{{.dp = 2},
                                           {.dp = 2, .zero = 1},
                                           {.dp = 3, .zero = 2},
                                           {.dp = 2, .zero = 3},
                                           {.cp = 3},
                                           {.dp = 4, .zero = 3, .shard_size = 2},
                                           {.pp = 2},
                                           {.pp = 3, .gpipe = true},
                                           {.tp = 2},
                                           {.cp = 2, .zero = 3},
                                           {.dp = 2, .pp = 2, .zero = 3},
                                           {.dp = 3, .pp = 2},
                                           {.pp = 2, .cp = 2, .tp = 2, .zero = 1}};
  return layouts;
}

struct AfterSteps {
  Tensor weights;
  std::int64_t samples = 0;
};

/// Returns what each rank has after that many steps which wait, on the simulator and on the host.
std::vector<AfterSteps> simulated_steps(const Layout& layout, int steps) {
  return simulate(layout.size(), [&](ProcessGroup& world) {
    QueuedTrainer trainer(world, layout, Device::cpu());
    const Tensor first = trainer.weights();
    std::int64_t samples = 0;
    for (int step = 0; step < steps; ++step) samples = trainer.step();
    CHECK_FALSE(same_bits(trainer.weights(), first));
    return AfterSteps{trainer.weights(), samples};
  });
}

void check_after_steps(const QueuedTrainer& trainer, const Tensor& samples,
                       const AfterSteps& expected) {
  CHECK(samples.to_vector<std::int64_t>() == std::vector{expected.samples});
  CHECK(same_bits(trainer.weights(), expected.weights));
}

/// Runs five steps: a queued one, two from a graph, one that waits, and the graph's again. On
/// backends that refuse a capture, it queues the graph's steps.
void check_five_steps(const ProcessGroup& world, const Layout& layout, const AfterSteps& expected) {
  INFO(layout.text());
  const Stream stream = Stream::create(world.device());
  const StreamScope scope(stream);
  QueuedTrainer trainer(world, layout, world.device());
  Tensor samples;
  std::function<void()> step = [&] { samples = trainer.queue_step(); };
  step();
  if (detail::runs_on_gpu(world) || virtual_gpus())
    step = [&, graph = Graph::capture(stream, step)] { graph.launch(stream); };
  step();
  step();
  CHECK(trainer.step() == expected.samples);
  step();
  check_after_steps(trainer, samples, expected);
  world.barrier();
}

TEST_CASE("queued and captured steps have the simulator's bits" * doctest::test_suite("backends")) {
  for (const Layout& layout : queued_layouts()) {
    const std::vector<AfterSteps> expected = simulated_steps(layout, 5);
    run(world_of(layout.size()),
        [&](ProcessGroup& world) { check_five_steps(world, layout, expected[world.rank()]); });
  }
}

/// Queues `steps` while the GPU is held, so that any wait for it would never end.
void check_no_wait(const ProcessGroup& world, const std::function<void()>& steps) {
  const Stream stream = Stream::current(world.device());
  stream.synchronize();
  world.barrier();
  const long memory = gpus::counts().live_memory;
  world.barrier();
  gpus::Hold hold(stream);
  const long waits = gpus::host_waits_of_thread();
  const detail::LaunchCounts before = detail::launch_counts(world);
  steps();
  const detail::LaunchCounts after = detail::launch_counts(world);
  CHECK(after.after_messages == before.after_messages);
  CHECK(after.early > before.early);
  CHECK(gpus::host_waits_of_thread() == waits);
  CHECK(gpus::counts().live_memory == memory);
  hold.release();
  world.barrier();
}

// The guard compares the replicas' gradients in steps 1, 2, 4 and 8.
TEST_CASE("on NCCL, a steady step waits for neither the GPU nor a message, and allocates nothing") {
  for (const Layout& layout : queued_layouts()) {
    const std::vector<AfterSteps> expected = simulated_steps(layout, 6);
    Config config = world_of("nccl-processes", layout.size());
    config.nccl.exact = layout.dp == 3 || layout.cp == 3;  // A sum of two terms has one order.
    config.nccl.register_buckets = true;
    const long registrations = gpus::counts().nccl_registrations;
    run(config, [&](ProcessGroup& world) {
      INFO(layout.text());
      QueuedTrainer trainer(world, layout, world.device());
      Tensor samples;
      for (int step = 0; step < 4; ++step) trainer.queue_step();
      check_no_wait(world, [&] {
        for (int step = 0; step < 2; ++step) samples = trainer.queue_step();
      });
      check_after_steps(trainer, samples, expected[world.rank()]);
    });
    CHECK((gpus::counts().nccl_registrations > registrations) ==
          (!config.nccl.exact && layout.dp * layout.cp > 1));
  }
}

TEST_CASE("on NCCL, nested experts with 16-bit gradients neither wait nor refuse a capture") {
  run(world_of("nccl-processes", 2), [](ProcessGroup& world) {
    const Stream stream = Stream::create(world.device());
    const StreamScope scope(stream);
    const Tensor tokens = Tensor::full({2}, 12.0F).to(DType::BFloat16).to(world.device());
    const train::Parameter expert{"expert", tokens.clone(), tokens.clone()};
    train::DataParallel dense(world, {ones_named("dense", 2, world.device())},
                              {.micro_batches = 4});
    train::DataParallel experts(group_of_one(world), {expert});
    const auto step = [&] {
      dense.queue_gradients([&](int) {
        experts.queue_gradients(
            [&](int) { return world.ialltoall(tokens, expert.gradient).wait(stream), 0; });
        return 3;
      });
    };
    step();
    check_no_wait(world, step);
    CHECK(common_value(expert.gradient) == 2);
    const Graph graph = Graph::capture(stream, step);
    increase(tokens, 12);
    graph.launch(stream);
    CHECK(common_value(expert.gradient) == 4);
  });
}

TEST_CASE("on NCCL, an evaluation with uneven split rows neither waits nor refuses a capture") {
  run(world_of("nccl-processes", 4), [](ProcessGroup& world) {
    const Stream stream = Stream::create(world.device());
    const StreamScope scope(stream);
    const Mesh mesh(world, {{"pp", 2}, {"tp", 2}});
    train::TensorParallel split(mesh["tp"], {.split_rows = true});
    train::Pipeline pipeline(mesh["pp"], train::forward_only(2, 3));
    const Shape own = split.part({3}, 0).block;
    const Tensor first = Tensor::full(own, 1.0F).to(world.device());
    const Tensor whole = Tensor::zeros({3}, DType::Float32, world.device());
    train::Stage stage = empty_stage();
    stage.input_shape = stage.output_shape = [&](int) { return Shape(own); };
    stage.forward = [&](const train::MicroBatch& batch) {
      split.icolumn_forward(mesh["pp"].rank() == 0 ? first : batch.input, whole).wait(stream);
      split.row_forward(whole, batch.output);
      split.gather(batch.output, 0, whole);
    };
    const auto evaluate = [&] { pipeline.queue_run(stage); };
    const double doubled = mesh["pp"].rank() == 0 ? 2 : 4;
    evaluate();
    check_no_wait(world, evaluate);
    CHECK(common_value(whole) == doubled);
    const Graph graph = Graph::capture(stream, evaluate);
    increase(first, 2);
    graph.launch(stream);
    CHECK(common_value(whole) == 3 * doubled);
  });
}

/// After a good step, `fail` makes a call that fails, and the ranks queue a step and save it.
template <class E>
void check_nothing_after(const Layout& layout, const RankMain& fail) {
  const Scratch scratch;
  std::atomic<int> unchanged = 0;
  const auto rank_main = [&](ProcessGroup& world) {
    QueuedTrainer trainer(world, layout, world.device());
    train::Checkpoints checkpoints(world, scratch / "run");
    for (int step = 0; step < 4; ++step) trainer.queue_step();
    const Tensor before = trainer.weights();
    checkpoints.save(4, trainer.state());
    try {
      fail(world);
      trainer.queue_step();
      layout.zero == 3 ? checkpoints.start_save(5, trainer.state())
                       : void(checkpoints.save(5, trainer.state()));
    } catch (const E&) {
      unchanged += same_bits(trainer.weights(), before) ? 1 : 0;
      throw;
    }
  };
  CHECK_THROWS_AS(run(world_of("nccl-processes", layout.size()), rank_main), E);
  CHECK(unchanged == layout.size());
  simulate(1, [&](ProcessGroup& world) {
    CHECK(train::Checkpoints(world, scratch / "run").list().size() == 1);
  });
}

TEST_CASE("after a failed call, a queued step changes no weight and no checkpoint holds it") {
  for (const Layout& layout : {Layout{.dp = 2}, Layout{.dp = 2, .zero = 3}, Layout{.pp = 2}}) {
    check_nothing_after<MismatchError>(layout, [](ProcessGroup& world) {
      const Tensor x = Tensor::zeros({4}, DType::Float32, world.device());
      for (const char* name : {"loss", "accuracy"}) world.allreduce(x.named(name));
      world.iallreduce(x.named(world.rank() == 0 ? "loss" : "accuracy"))
          .wait(Stream::current(world.device()));
    });
    check_nothing_after<BackendError>(layout, [](ProcessGroup& world) {
      world.barrier();
      if (world.rank() == 1) gpus::break_network(1);
    });
  }
}

}  // namespace
}  // namespace rankwise::test
