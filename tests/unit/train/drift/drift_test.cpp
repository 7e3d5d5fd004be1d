// Tests the simulator's comparison of replicas: each cause of drift is named, and the check
// changes nothing else about a run.

#include <thread>

#include "heap.hpp"
#include "stderr_capture.hpp"
#include "train/drift/quadratic.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("drift");

using train::AdamW;
using train::DataParallel;
using train::GradientGuard;
using train::Parameter;
using train::Sgd;

/// Returns the program's finding, which must be the same on the host and on virtual GPUs.
Caught drift_of(int size, const RankMain& program) {
  Caught error = caught<TrainingError>([&] { simulate(strict_world(size), program); });
  CHECK(caught<TrainingError>([&] { simulate(strict_world(size, "sim-virtual"), program); }).text ==
        error.text);
  return error;
}

/// Runs in place of one rank's third step.
using WrongStep = std::function<void(const Parameter&, AdamW&)>;

/// Trains for `steps` steps, with DataParallel or with an allreduce of the program's own.
RankMain with_mistake(const WrongStep& wrong_step, int steps, bool by_hand = false) {
  return [=](ProcessGroup& world) {
    const Quadratic model(world);
    std::optional<DataParallel> replicas;
    if (!by_hand) replicas.emplace(world, train::Parameters{model.w});
    AdamW optimizer({model.w}, {.learning_rate = 0.125});
    for (int step = 1; step <= steps; ++step) {
      if (replicas) {
        model.reduce(*replicas, step);
      } else {
        model.backward(10 * step + world.rank());
        world.allreduce(model.w.gradient);
      }
      step == 3 && world.rank() == 2 ? wrong_step(model.w, optimizer) : optimizer.step(at(9));
    }
  };
}

void step_faster(const Parameter& /*w*/, AdamW& optimizer) {
  optimizer.set_learning_rate(0.25);
  optimizer.step(at(9));
}

TEST_CASE("drift names the parameter, the ranks, the step, the line, the cause and the remedy") {
  const Caught error = drift_of(3, with_mistake(step_faster, 6));
  CHECK(error.text ==
        "replicas drift apart: \"w\" differs between ranks 0 and 2 after step 3\n"
        "  rank 0  AdamW::step #3  learning_rate 0.125  job.cpp:9\n"
        "  rank 2  AdamW::step #3  learning_rate 0.25   job.cpp:9\n"
        "cause: the learning rates differ\n"
        "hint: set the rate on all ranks, and from values that they share, such as a loss that has "
        "been reduced\n"
        "to switch this check off, add \"drift\" or \"drift:w\" to the config's sim.ignore");
  CHECK(error.ranks == std::vector{0, 2});
}

TEST_CASE("each cause of drift is told from the others") {
  const auto step_after = [](const WrongStep& change) -> WrongStep {
    return [=](const Parameter& w, AdamW& optimizer) {
      change(w, optimizer);
      optimizer.step();
    };
  };
  const std::vector<std::pair<std::string, WrongStep>> mistakes{
      {"the learning rates differ", step_faster},
      {"rank 2 skipped the step", [](const Parameter&, AdamW&) {}},
      {"rank 2 skipped the step",
       [](const Parameter& w, AdamW& optimizer) {
         optimizer.step_if(Tensor::full({}, false).to(w.value.device()));
       }},
      {"that of rank 2 is 0.5 times that of rank 0",
       step_after([](const Parameter& w, AdamW&) { rewrite(w.gradient, 0.5); })},
      {"changed after their reduction",
       step_after([](const Parameter& w, AdamW&) { rewrite(w.gradient, 1, 1); })},
      {"written outside the optimizer",
       step_after([](const Parameter& w, AdamW&) { rewrite(w.value, 1, 1); })},
      {"the optimizers' states differ", step_after([](const Parameter&, AdamW& optimizer) {
         const train::State state = optimizer.state();
         rewrite(detail::entries_of(state).at("adamw/w/mean").tensor, 0);
       })}};
  for (const auto& mistake : mistakes) {
    // With 3 steps, the mistake is in the last one.
    for (const int steps : {3, 5}) {
      const Caught error = drift_of(3, with_mistake(mistake.second, steps));
      CHECK_SAYS(error, mistake.first);
      CHECK_SAYS(error, "between ranks 0 and 2 after step 3\n");
    }
  }
  // Without DataParallel, a rank's own gradient could be that of a local step until the next one.
  for (const auto& mistake : mistakes) {
    const Caught error = drift_of(3, with_mistake(mistake.second, 5, /*by_hand=*/true));
    CHECK_SAYS(error, mistake.first);
    CHECK_SAYS(error, " and 2 after step 3\n");
  }
}

TEST_CASE("options other than the learning rate are shown") {
  const Caught error = drift_of(2, [](ProcessGroup& world) {
    const Quadratic model(world);
    DataParallel replicas(world, {model.w});
    Sgd optimizer({model.w}, {.weight_decay = 0.5 * world.rank()});
    model.reduce(replicas, 1);
    optimizer.step();
  });
  CHECK_SAYS(error, "rank 1  Sgd::step #1  weight_decay 0.5");
  CHECK_SAYS(error, "the optimizers' options differ");
}

TEST_CASE("a gradient that goes past DataParallel is found") {
  const auto program = [](bool only_once) {
    return [=](ProcessGroup& world) {
      const Quadratic model(world);
      DataParallel replicas(world, {model.w});
      Sgd optimizer({model.w});
      for (int step = 1; step <= 4; ++step) {
        model.backward(10 * step + world.rank());
        if (only_once && step != 2) model.reduce(replicas, step);
        optimizer.step();
        world.allreduce(Tensor::full({}, 1.0F).named("loss"));
      }
    };
  };
  for (const bool only_once : {false, true}) {
    const Caught error = drift_of(2, program(only_once));
    CHECK_SAYS(error, "never reduced");
    CHECK_SAYS(error, only_once ? "after step 2" : "after step 1");
  }
}

TEST_CASE("a gradient that goes past DataParallel is found under a warm-up from 0") {
  const Caught error = drift_of(2, [](ProcessGroup& world) {
    const Quadratic model(world);
    const DataParallel replicas(world, {model.w});
    AdamW optimizer({model.w});
    for (int step = 0; step < 4; ++step) {
      model.backward(10 * step + world.rank());
      optimizer.set_learning_rate(0.01 * step);
      optimizer.step();
    }
  });
  CHECK_SAYS(error, "never reduced");
  CHECK_SAYS(error, "after step 2");
}

TEST_CASE("a mistake at a learning rate of 0 is named when the next step shows it") {
  for (const bool skips : {false, true}) {
    const Caught error = drift_of(2, [=](ProcessGroup& world) {
      const Quadratic model(world);
      DataParallel replicas(world, {model.w});
      AdamW optimizer({model.w});
      for (int step = 0; step < 4; ++step) {
        model.reduce(replicas, step);
        optimizer.set_learning_rate(0.01 * step);
        const bool wrong = step == 0 && world.rank() == 1;
        if (wrong) rewrite(model.w.gradient, 0.5);
        if (!wrong || !skips) optimizer.step();
      }
    });
    CHECK_SAYS(error, skips ? "rank 1 skipped the step" : "scaled by different factors");
    CHECK_SAYS(error, "after step 1");
  }
}

TEST_CASE("a gradient counts as reduced if one of two DataParallels has reduced it") {
  const Caught error = drift_of(2, [](ProcessGroup& world) {
    const Quadratic model(world);
    DataParallel replicas(world, {model.w});
    const DataParallel for_larger_batches(world, {model.w}, {.micro_batches = 4});
    Sgd optimizer({model.w});
    model.reduce(replicas, 1);
    if (world.rank() == 1) rewrite(model.w.gradient, 0.5);
    optimizer.step();
  });
  CHECK_SAYS(error, "scaled by different factors");
}

TEST_CASE("an optimizer that only one rank has does not hide drift in another") {
  const Caught error = drift_of(3, [](ProcessGroup& world) {
    std::optional<Sgd> probe;
    if (world.rank() == 2) probe.emplace(train::Parameters{Quadratic(world, "probe").w});
    with_mistake(step_faster, 5, /*by_hand=*/true)(world);
  });
  CHECK_SAYS(error, "the learning rates differ");
}

TEST_CASE("a guard over too small a group scales a replica by different factors") {
  const auto program = [](bool whole_model) {
    return [=](ProcessGroup& world) {
      const Quadratic norm(world, "norm");
      const Quadratic shard(world, "shard" + std::to_string(world.rank()));
      GradientGuard guard(whole_model ? world : group_of_one(world), {norm.w, shard.w},
                          {.max_norm = 0.5});
      Sgd optimizer({norm.w, shard.w});
      for (int step = 1; step <= 3; ++step) {
        world.allreduce(Tensor::zeros({4}).named("activations"));
        norm.backward(step);
        shard.backward(step + world.rank());
        if (guard.admit()) optimizer.step();
      }
    };
  };
  const Caught error = drift_of(2, program(false));
  CHECK_SAYS(error, "\"norm\" differs between ranks 0 and 1 after step 1");
  CHECK_SAYS(error, "scaled by different factors");
  check_passes(2, program(true));
}

TEST_CASE("hybrid sharding compares the ranks that hold the same shard") {
  const Caught error = drift_of(4, [](ProcessGroup& world) {
    train::ShardedDataParallel shards(world, {{"layer", {{"w", {32}}}}}, nullptr,
                                      {.shard_size = 2});
    Sgd optimizer(shards.parameters(), {.learning_rate = world.rank() == 3 ? 1 : 0.5});
    shards.compute_gradients([&](int) {
      shards.backward(0, [](const train::Parameters& p) { increase(p[0].gradient, 1); });
      return 1;
    });
    optimizer.step();
  });
  CHECK_SAYS(error, "\"w\" differs between ranks 1 and 3 after step 1");
}

TEST_CASE("the stages that hold a tied weight are compared") {
  const Caught error = drift_of(3, [](ProcessGroup& world) {
    const Quadratic model(world, world.rank() == 1 ? "middle" : "embedding");
    DataParallel replicas(group_of_one(world), {model.w});
    Sgd optimizer({model.w}, {.weight_decay = 0.25 * world.rank()});
    train::Stage stage = empty_stage();
    stage.backward = [&](const train::MicroBatch&) { model.backward(world.rank()); };
    train::Pipeline(world, train::gpipe(3, 1)).compute_gradients(replicas, stage);
    optimizer.step();
  });
  CHECK_SAYS(error, "\"embedding\" differs between ranks 0 and 2 after step 1");
}

TEST_CASE("the launches of a captured step are compared") {
  const auto program = [](double later_rate) {
    return [=](ProcessGroup& world) {
      const Stream stream = Stream::create(world.device());
      const StreamScope scope(stream);
      const Quadratic model(world);
      DataParallel replicas(world, {model.w});
      GradientGuard guard(world, {model.w}, {.max_norm = 1});
      Sgd optimizer({model.w}, {.learning_rate = 0.5});
      const auto step = [&] {
        replicas.queue_gradients([&](int batch) { return model.backward(batch); });
        optimizer.step_if(guard.admit_on_stream());
      };
      step();
      const Graph graph = Graph::capture(stream, step);
      graph.launch(stream);
      if (world.rank() == 1) optimizer.set_learning_rate(later_rate);
      for (int launch = 0; launch < 2; ++launch) graph.launch(stream);
    };
  };
  const Config config = strict_world(2, "sim-virtual");
  CHECK_FAILS(TrainingError, "rank 1  Sgd::step_if #3  learning_rate 0.25",
              simulate(config, program(0.25)));
  CHECK_NOTHROW(simulate(config, program(0.5)));
}

TEST_CASE("a step on a helper thread counts for the rank that made the optimizer") {
  const WrongStep on_thread = [](const Parameter& w, AdamW& optimizer) {
    std::jthread([&] { step_faster(w, optimizer); }).join();
  };
  CHECK_FAILS(TrainingError, "the learning rates differ",
              simulate(strict_world(3), with_mistake(on_thread, 4)));
}

/// Returns what a world prints in which three parameters drift in every step.
std::string drift_warnings(const Config& config) {
  const StderrCapture capture;
  simulate(config, [](ProcessGroup& world) {
    const std::array models{Quadratic(world, "w[0]"), Quadratic(world, "w[1]"),
                            Quadratic(world, "bias")};
    DataParallel replicas(world, {models[0].w, models[1].w, models[2].w});
    Sgd optimizer(replicas.parameters(), {.learning_rate = 0.1 * (1 + world.rank())});
    for (int step = 0; step < 4; ++step) {
      replicas.compute_gradients([&](int batch) {
        for (const Quadratic& model : models) model.backward(batch);
        return 1;
      });
      optimizer.step();
    }
  });
  std::fputs("the end\n", stderr);
  return capture.read_until("the end\n");
}

TEST_CASE("drift is one warning by default, which the config can switch off") {
  Config config = world_of("sim", 5);
  const Caught warning{drift_warnings(config)};
  CHECK(warning.text.starts_with("rankwise: warning: replicas drift apart: \"w[0]\" differs"));
  CHECK(warning.text.rfind("rankwise: ") == 0);
  for (int run = 0; run < 5; ++run) CHECK(drift_warnings(config) == warning.text);

  CHECK_SAYS(warning, "\"drift:w[[]0]\"");
  config.sim.ignore = {"drift:w[[]0]", "compare"};
  CHECK_SAYS(Caught{drift_warnings(config)}, "\"w[1]\" differs");
  config.sim.ignore = {"drift:w*"};
  CHECK_SAYS(Caught{drift_warnings(config)}, "\"bias\" differs");
  config.sim.ignore = {"drift"};
  CHECK(drift_warnings(config) == "the end\n");
}

TEST_CASE("nothing is compared without values, or on a real backend") {
  Config meta = world_of("sim", 2);
  meta.device = "meta";
  CHECK(drift_warnings(meta) == "the end\n");
  CHECK_NOTHROW(rankwise::run(strict_world(3, "tcp"), with_mistake(step_faster, 4)));
}

TEST_CASE("the comparison adds no call, no kernel and no time") {
  const auto events_of = [](Config config, std::vector<std::string> ignore) {
    std::vector<std::string> events;
    config.sim.ignore = std::move(ignore);
    config.sim.jitter = 1;
    config.on_event = [&](const TraceEvent& event) {
      events.push_back(std::to_string(event.rank) + event.name +
                       std::to_string(event.time.count()) + " " +
                       std::to_string(event.duration.count()));
    };
    simulate(config, with_mistake([](const Parameter&, AdamW& own) { own.step(); }, 4));
    std::ranges::sort(events);
    return events;
  };
  for (const char* backend : {"sim", "sim-virtual"}) {
    const std::vector events = events_of(strict_world(3, backend), {});
    CHECK(events.size() > 12);
    CHECK(events == events_of(strict_world(3, backend), {"drift"}));
  }
}

TEST_CASE("the comparison's memory does not grow, even if one rank never steps") {
  simulate(strict_world(2), [](ProcessGroup& world) {
    const Quadratic model(world);
    DataParallel replicas(world, {model.w});
    Sgd optimizer({model.w});
    std::size_t before = 0;
    for (int step = 0; step < 300; ++step) {
      model.reduce(replicas, step);
      if (world.rank() == 0) optimizer.step();
      world.broadcast(model.w.value, 0);
      if (step == 20) before = heap_bytes();
    }
    CHECK(heap_bytes() < before + 20'000);
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
