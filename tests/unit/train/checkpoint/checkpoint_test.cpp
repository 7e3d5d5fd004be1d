// Tests saving and loading checkpoints: resuming on other worlds, the stored format of version 1,
// replicas, pruning, and states that do not match.

#include "source_tree.hpp"
#include "train/checkpoint/stored.hpp"
#include "train/matrices.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("checkpoints");

using train::Checkpoints;
using train::State;

/// A training job with every kind of state. Its gradients depend on the sampler and on a
/// random stream.
struct Job {
  explicit Job(const ProcessGroup& world)
      : shards(world, {{"one", {{"a", {57}}, {"b", {5}}}}, {"two", {{"c", {1}, DType::BFloat16}}}},
               nullptr, {.micro_batches = 4, .tree_order = true}),
        guard(world, shards.parameters(), {.max_norm = 1, .loss_scale = 4, .growth_interval = 2}),
        optimizer(shards.parameters(), {.learning_rate = 0.125}),
        state(shards.state()) {
    state.add(guard.state()).add(optimizer.state()).add(sampler.state()).add("dropout", dropout);
  }

  void train(int steps) {
    for (int step = 0; step < steps; ++step, sampler.advance()) {
      const Random masks(dropout());
      shards.compute_gradients([&](int m) {
        const std::int64_t sample = sampler.current(m, 4).at(0);
        for (const int unit : {1, 0}) {
          shards.backward(unit, [&](const train::Parameters& lent) {
            for (const train::Parameter& p : lent)
              p.gradient.copy_from(
                  noise(p.value.shape(), masks.keyed(sample)()).to(p.value.dtype()));
          });
        }
        return 1;
      });
      if (guard.admit()) optimizer.step();
    }
  }

  train::ShardedDataParallel shards;
  train::GradientGuard guard;
  train::AdamW optimizer;
  train::Sampler sampler{{.samples = 16, .batch_size = 4}};
  Random dropout{7};
  State state;
};

/// Resumes a job on `size` ranks from the folder `from` if that has a checkpoint, trains it up to
/// `step` and saves it in `to`. Returns the bytes of the exported checkpoint.
std::string trained_to(int size, const fs::path& from, int step, const fs::path& to) {
  simulate(size, [&](ProcessGroup& world) {
    Job job(world);
    job.train(step - static_cast<int>(Checkpoints(world, from).load_latest(job.state).value_or(0)));
    Checkpoints(world, to).load_latest({});
    Checkpoints(world, to).save(step, job.state);
  });
  CHECK(train::export_checkpoint(to, to / "joined") == step);
  return contents_of(to / "joined");
}

TEST_CASE("a run resumed on any world has the bits of the unbroken one") {
  const Scratch scratch;
  const std::string at_three = trained_to(4, scratch / "none", 3, scratch / "three");
  const std::string at_six = trained_to(2, scratch / "none", 6, scratch / "six");
  CHECK(at_three.substr(at_three.size() - 900) != at_six.substr(at_six.size() - 900));
  for (const int size : {1, 3, 6}) {
    CHECK(trained_to(size, scratch / "three", 3, scratch / std::to_string(size)) == at_three);
    CHECK(trained_to(size, scratch / "three", 6, scratch / std::to_string(size)) == at_six);
  }
}

// tests/stored/checkpoint-v1 is trained_to(4, ..., 3, ...). It must never be written again.
TEST_CASE("a checkpoint of format version 1 resumes") {
  const Scratch scratch;
  const fs::path stored = source_path("tests/stored/checkpoint-v1");
  CHECK(trained_to(3, stored, 3, scratch / "a") ==
        trained_to(1, scratch / "none", 3, scratch / "b"));
  CHECK(trained_to(3, stored, 6, scratch / "a") ==
        trained_to(1, scratch / "none", 6, scratch / "b"));
  simulate(1, [&](ProcessGroup& world) { CHECK(Checkpoints(world, stored).load_latest({}) == 3); });
}

TEST_CASE("each rank's random stream goes on, and a new rank's repeats no other") {
  const Scratch scratch;
  const auto draws = [&](int size, bool resumes) {
    return simulate(size, [&](ProcessGroup& world) {
      Checkpoints checkpoints(world, scratch / "run");
      const State state = State().add_rank_random(world);
      const std::uint64_t first = rank_random(world)();
      rank_random(world) = Random(rank_random(world).seed(), resumes ? 0 : 5);
      resumes ? void(checkpoints.load_latest(state)) : void(checkpoints.save(3, state));
      return std::pair(first, rank_random(world)());
    });
  };
  const auto unbroken = draws(2, false);
  const auto resumed = draws(3, true);
  CHECK(std::vector(resumed.begin(), resumed.begin() + 2) == unbroken);
  CHECK(resumed[2].second != resumed[2].first);
}

TEST_CASE("every dtype, any name, and blocks of many chunks come back in other blocks") {
  const Scratch scratch;
  std::map<std::string, Tensor> wholes{{"../\"\n\\é", noise({2, 3}, 1)},
                                       {"empty", Tensor::zeros({0, 3})},
                                       {"large", noise({3, 400'000}, 1)}};
  for (const DType dtype : all_dtypes())
    wholes[std::string(to_string(dtype))] = sample(dtype, {3, 5}, 1);
  const auto blocks_of = [&](const ProcessGroup& world, std::size_t dimension) {
    const train::TensorParallel splitter(world);
    State state;
    for (const auto& [name, whole] : wholes) {
      const train::Part part = splitter.part(whole.shape(), dimension);
      const Tensor block = Tensor::zeros(part.block, whole.dtype());
      splitter.split(whole, dimension, block);
      state.add(name, block, part);
    }
    return state;
  };
  simulate(2, [&](ProcessGroup& world) {
    Checkpoints(world, scratch / "run").save(0, blocks_of(world, 1));
  });
  simulate(4, [&](ProcessGroup& world) {
    const State expected = blocks_of(world, 0);
    State state;
    for (const auto& [name, entry] : detail::entries_of(expected))
      state.add(name, Tensor::zeros(entry.tensor.shape(), entry.tensor.dtype()), entry.part);
    Checkpoints(world, scratch / "run").load_latest(state);
    for (const auto& [name, entry] : detail::entries_of(state))
      CHECK_MESSAGE(same_bits(entry.tensor, detail::entries_of(expected).at(name).tensor), name);
  });
}

TEST_CASE("replicas are stored once, shared among the members, and must agree") {
  const Scratch scratch;
  simulate(2, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    const fs::path saved =
        checkpoints.save(1, State().add("a", kilobytes(10)).add("b", kilobytes(10)));
    for (const char* file : {"rank-00000.safetensors", "rank-00001.safetensors"})
      CHECK(fs::file_size(saved / file) / 1000 == 10);
    CHECK_FAILS(MismatchError, "\"loss\": ranks 0 and 1 hold replicas of it that differ",
                checkpoints.save(2, State().add("loss", tensor({world.rank()}))));
    CHECK_FAILS(MismatchError, "the same step", checkpoints.save(2 + world.rank(), {}));
    CHECK_FAILS(MismatchError, "no rank holds element 2",
                checkpoints.save(2, numbered_state(world, tensor({1}))));
    CHECK(checkpoints.list() == std::vector{saved});

    Checkpoints trusting(world, scratch / "other", {.compare_replicas = false});
    const Tensor loss = tensor({world.rank()});
    trusting.save(1, State().add("loss", loss));
    trusting.load_latest(State().add("loss", loss));
    CHECK(loss.to_vector<int>() == std::vector{0});
  });
}

TEST_CASE("pruning keeps the last ones, and touches nothing else") {
  const Scratch scratch;
  simulate(1, [&](ProcessGroup& world) {
    fs::create_directories(scratch / "run/1-step-1");
    fs::create_directories(scratch / "run/partial-results");
    for (const int step : {8, 9, 10}) save_numbered(world, scratch / "run", step);
    CHECK(names_in(scratch / "run") == std::vector<std::string>{"000002-step-9", "000003-step-10",
                                                                "1-step-1", "partial-results"});
  });
}

TEST_CASE("floats convert, and a state that does not fit is refused before any of it changes") {
  const Scratch scratch;
  simulate(1, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    train::Sampler sampler({.samples = 10, .batch_size = 2});
    checkpoints.save(1, sampler.state().add("a", tensor({1.5})).add("b", tensor({1, 2})));
    const Tensor a = Tensor::zeros({1});
    const auto load = [&](const std::string& name, const Tensor& other) {
      checkpoints.load_latest(State().add("a", a).add(name, other));
    };
    CHECK_FAILS(train::CheckpointError, "holds no tensor \"c\"", load("c", tensor({0})));
    CHECK_FAILS(train::CheckpointError, "is int32[2], and this program's is int32[1]",
                load("b", tensor({0})));
    CHECK_FAILS(train::CheckpointError, "this program's is float32[2]",
                load("b", Tensor::zeros({2})));
    CHECK_FAILS(UsageError, "meta tensor",
                load("b", Tensor::zeros({2}, DType::Int32, Device::meta())));
    CHECK_FAILS(UsageError, "\"a\": the name stands twice", load("a", a));
    CHECK_FAILS(UsageError, "no UTF-8", load("\xff", a));
    CHECK(a.to_vector<float>() == std::vector{0.0F});
    load("b", tensor({0, 0}));
    CHECK(a.to_vector<float>() == std::vector{1.5F});

    train::Sampler other({.samples = 11, .batch_size = 2});
    CHECK_FAILS(train::CheckpointError, "its sampler had 10 samples",
                checkpoints.load_latest(other.state()));
  });
}

TEST_CASE("a checkpoint that does not fit one member changes no other member's state") {
  const Scratch scratch;
  simulate(2, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    checkpoints.save(1, State().add("a", tensor({1})));
    const Tensor a = tensor({7});
    const State state = State().add(world.rank() == 0 ? "a" : "b", a);
    CHECK(state.bytes() == 4);
    CHECK_FAILS(train::CheckpointError, "holds no tensor \"b\"", checkpoints.load_latest(state));
    CHECK(a.to_vector<int>() == std::vector{7});
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
