// Tests that a member's virtual GPU outlives its worlds, and still computes once one has failed.

#include <rankwise/train.hpp>

#include "counting_job.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("elastic");

constexpr int kAdamSteps = 2;

/// What a member keeps on its GPU from one generation to the next.
struct KeptModel {
  explicit KeptModel(const Device& gpu)
      : stream(Stream::create(gpu)),
        parameters{{"weight", tensor({1.0F, 2.0F}).to(gpu), tensor({0.0F, 0.0F}).to(gpu)}} {
    Stream::current(gpu).synchronize();
  }

  std::vector<float> weights() const { return parameters[0].value.to_vector<float>(); }

  Stream stream;
  train::Parameters parameters;
  train::AdamW optimizer{parameters, {.learning_rate = 0.1}};
  std::vector<std::vector<float>> history;  ///< The weights after each step.
};

/// Copies the weights to the host when the rank's function ends, by an exception too.
struct WeightsAtExit {
  const KeptModel& model;
  std::vector<float>& copy;

  ~WeightsAtExit() { copy = model.weights(); }
};

/// Returns the weights after each step, and checks that all members and all copies agree on them.
std::vector<std::vector<float>> train_kept_models(const Config& config) {
  std::vector<std::optional<KeptModel>> models(config.world_size.value());
  std::vector<std::vector<float>> copies(models.size());
  run_elastic(config, [&](ProcessGroup& world, const Generation& generation) {
    const int id = generation.members[world.rank()];
    KeptModel& model = models[id] ? *models[id] : models[id].emplace(world.device());
    const StreamScope scope(model.stream);
    const WeightsAtExit at_exit{model, copies[id]};
    const Tensor& gradient = model.parameters[0].gradient;
    try {
      while (model.history.size() < kAdamSteps) {
        const float own =
            world.rank() == 0 ? 1.0F - 3.0F * static_cast<float>(model.history.size()) : 0;
        gradient.copy_from(tensor({own, 2 * own}));
        world.allreduce(gradient);
        commit(world, [&] {
          model.stream.launch({.time = 5ms}, {});
          model.optimizer.step();
          model.history.push_back(model.weights());
          model.stream.synchronize();
        });
      }
    } catch (const PeerError&) {
      CHECK_NOTHROW(model.weights());
      throw;
    }
  });
  std::vector<std::vector<float>> longest;
  for (const std::optional<KeptModel>& model : models) {
    if (model && model->history.size() > longest.size()) longest = model->history;
  }
  for (std::size_t id = 0; id < models.size(); ++id) {
    if (!models[id] || models[id]->history.empty()) continue;
    CHECK(std::equal(models[id]->history.begin(), models[id]->history.end(), longest.begin()));
    CHECK(copies[id] == models[id]->history.back());
  }
  return longest;
}

TEST_CASE("an AdamW step in a commit gives the same weights, whoever crashes when") {
  Config config = elastic_world(3, {});
  const std::vector expected = train_kept_models(config);
  REQUIRE(expected.size() == kAdamSteps);
  CHECK(expected[0][0] == doctest::Approx(0.899));
  config.device = "virtual";
  explore({.config = config, .seeds = 2, .crashes = true}, [&](const Config& world) {
    // Pairs of crashes would take long, so only those at two calls are tried.
    const std::vector<Fault>& faults = world.sim.faults;
    if (faults.size() == 2 && (faults[0].at_message || faults[1].at_message)) return;
    const std::vector history = train_kept_models(world);
    CHECK(history == expected);
  });
  // These crashes also come while the survivors are within an update.
  for (auto time = 0ms; time < 30ms; ++time) {
    config.sim.faults = {{.rank = 1, .at_time = time}};
    CHECK(train_kept_models(config) == expected);
  }
}

TEST_CASE("a GPU keeps its memory, and still finds races in the next world") {
  for (const char* device : {"virtual", "meta"}) {
    Config config = elastic_world(3, {{.at_call = 2}});
    config.device = device;
    std::vector<Tensor> kept(3);
    run_elastic(config, [&](ProcessGroup& world, const Generation& generation) {
      Tensor& own = kept[generation.members[world.rank()]];
      if (generation.number == 0) own = Tensor::zeros({256}, DType::Float32, world.device());
      CHECK(own.device() == world.device());
      CHECK(memory_use(world.device()).bytes == 1024);
      world.allreduce(own);
      world.allreduce(own);
      if (generation.number == 0) return;
      Stream::current(world.device()).launch({.writes = {own}}, {});
      const Stream other = Stream::create(world.device());
      CHECK_THROWS_AS(other.launch({.writes = {own}}, {}), RaceError);
    });
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
