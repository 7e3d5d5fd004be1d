// Tests ElasticState and Checkpoints across generations that the test itself begins and ends. So
// they run on every backend, with ranks that are threads, and with any change of members.

#include <future>
#include <numeric>

#include "checkpoint/folder/folder_lock.hpp"
#include "elastic/piece_exchange.hpp"
#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/membership/generation.hpp"
#include "scratch.hpp"
#include "stderr_capture.hpp"
#include "train/checkpoint/disk.hpp"
#include "train/checkpoint/stored.hpp"
#include "train/elastic/elastic_model.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("elastic");

using train::Checkpoints;
using train::ElasticState;
using train::State;

/// Stands in for run_elastic(), and for its protocol.
class ScriptedJob : detail::MembershipClient {
 public:
  /// Runs the next generation, whose ranks are the members with these ids.
  void generation(const std::vector<int>& ids, const RankMain& rank_main) {
    for (const int id : ids) {
      const auto [member, is_new] = members_.try_emplace(id, client());
      if (is_new) member->second.is_newcomer = number_ > 0;
      member->second.enter({.number = number_});
    }
    ++number_;
    const int size = static_cast<int>(ids.size());
    const bool on_gpu = chosen_backend().starts_with("nccl");
    run(on_gpu ? gpu_world(size) : world_of(size), [&](ProcessGroup& world) {
      detail::Rank::of(world).helper_state().elastic_member = &members_.at(ids[world.rank()]);
      rank_main(world);
    });
  }

 private:
  MembershipClient& client() { return *this; }
  detail::Decision decide(const detail::Report& report) override {
    return {.view = {.commits = report.commits}};
  }
  std::shared_ptr<detail::Rank> connect() override { return nullptr; }
  bool has_newcomers(std::chrono::nanoseconds /*now*/) override { return false; }

  std::map<int, detail::ElasticMember> members_;
  int number_ = 0;
};

void fail_world(const ProcessGroup& world) {
  detail::Rank& rank = detail::Rank::of(world);
  if (!rank.running()) return;
  const detail::RankLock::Guard guard(rank.lock(), {.function = "the test"});
  rank.primitive().abort(std::make_exception_ptr(detail::MembershipChange("a rank is lost")));
}

TEST_CASE("an update takes effect after its world has failed or closed" *
          doctest::test_suite("backends")) {
  if (!one_process()) return;
  for (const bool closes : {false, true}) {
    const ElasticLayout layout{.zero = closes ? 3 : 0, .dtype = DType::BFloat16};
    ScriptedJob job;
    std::array<std::promise<void>, 2> updating;
    const auto first = [&](ProcessGroup& world) {
      ElasticModel model(world, layout);
      ElasticState elastic(world, model.state());
      model.compute_gradients();
      elastic.commit([&] {
        // A simulated rank may block only in a call. If its commit fails, it is told to update.
        updating[world.rank()].set_value();
        if (!has_virtual_clock(2)) updating[1 - world.rank()].get_future().wait();
        fail_world(world);
        if (closes) detail::Rank::of(world).close();
        model.update();
      });
    };
    CHECK_FAILS(PeerError, "a rank is lost", job.generation({0, 1}, first));
    job.generation({0, 1, 2},
                   [&, expected = undisturbed_result(3, layout.dtype)](ProcessGroup& world) {
                     ElasticModel model(world, layout);
                     ElasticState elastic(world, model.state());
                     CHECK(elastic.step() == 1);
                     while (elastic.step() < 3) {
                       model.compute_gradients();
                       elastic.commit([&] { model.update(); });
                     }
                     CHECK(model.result() == expected);
                   });
  }
}

TEST_CASE("an update may launch a graph after its world has failed" *
          doctest::test_suite("backends")) {
  if (!one_process() || (!virtual_gpus() && chosen_backend() != "nccl")) return;
  const auto rank_main = [](ProcessGroup& world) {
    const Stream stream = Stream::create(world.device());
    const StreamScope scope(stream);
    const Tensor one = tensor({1.0F}).to(world.device());
    const train::Parameters parameters{{"weight", one.clone(), one}};
    train::Sgd optimizer(parameters, {.learning_rate = 1});
    ElasticState elastic(world, State().add(parameters));
    CHECK(parameters[0].value.to_vector<float>()[0] == 1 - elastic.step());
    const Graph graph = Graph::capture(stream, [&] { optimizer.step(); });
    elastic.commit([&] {
      fail_world(world);
      graph.launch(stream);
    });
  };
  ScriptedJob job;
  for (int generation = 0; generation < 2; ++generation)
    CHECK_FAILS(PeerError, "a rank is lost", job.generation({0}, rank_main));
}

TEST_CASE("a restore moves columns to rows, in several messages" *
          doctest::test_suite("backends")) {
  if (!one_process()) return;
  constexpr std::int64_t kRows = 3;
  constexpr std::int64_t kColumns = 2 * (train::kRestoreMessageBytes / 8 + 5);
  ScriptedJob job;
  job.generation({0, 1}, [&](ProcessGroup& world) {
    const std::int64_t first = world.rank() * kColumns / 2;
    const Tensor block = Tensor::zeros({kRows, kColumns / 2}, DType::Int64);
    for (std::int64_t row = 0; row < kRows; ++row) {
      const std::span values = block.slice(row, row + 1).values<std::int64_t>();
      std::iota(values.begin(), values.end(), row * kColumns + first);
    }
    const train::Part part{{kRows, kColumns}, {0, first}};
    ElasticState(world, State().add("matrix", block.to(world.device()), part)).commit([] {});
  });
  // Rank 1 has a row of padding.
  job.generation({0, 1}, [&](ProcessGroup& world) {
    const Tensor rows = Tensor::zeros({2, kColumns}, DType::Int64, world.device());
    const train::Part part{{kRows, kColumns}, {2 * world.rank(), 0}};
    const ElasticState elastic(world, State().add("matrix", rows, part));
    std::vector<std::int64_t> expected(2 * kColumns);
    std::iota(expected.begin(), expected.end() - world.rank() * kColumns,
              2 * kColumns * world.rank());
    CHECK(bool(rows.to_vector<std::int64_t>() == expected));
  });
}

TEST_CASE("a stream of rank_random stays with its rank, or begins anew") {
  ScriptedJob job;
  std::vector<Random> before(3);
  job.generation({0, 1, 2}, [&](ProcessGroup& world) {
    ElasticState elastic(world, State().add_rank_random(world));
    rank_random(world)();
    elastic.commit([] {});
    before[world.rank()] = rank_random(world);
    rank_random(world)();
  });
  job.generation({0, 2, 3}, [&](ProcessGroup& world) {
    const ElasticState elastic(world, State().add_rank_random(world));
    CHECK(!elastic.went_back());
    const Random& own = rank_random(world);
    CHECK((own == before[world.rank()]) == (world.rank() != 1));
    CHECK(std::ranges::count(before, own.seed(), &Random::seed) == (world.rank() != 1 ? 1 : 0));
  });
}

TEST_CASE("a state that lives outside rank_main, and one without values, come back") {
  ScriptedJob job;
  std::array<std::int64_t, 2> numbers{};
  const auto rank_main = [&](ProcessGroup& world) {
    std::int64_t& number = numbers[world.rank()];
    const Tensor huge = Tensor::zeros({1LL << 34}, DType::Float32, Device::meta());
    ElasticState elastic(world, State().add("number", number).add("huge", huge));
    CHECK(number == 10 * elastic.step());
    number += 10;
    elastic.commit([] {});
    number = -1;
  };
  job.generation({0}, rank_main);
  job.generation({0, 1}, rank_main);
}

TEST_CASE("a run that has lost its state says so") {
  ScriptedJob job;
  const auto rank_main = [](ProcessGroup& world) {
    const train::Part part{.whole = {2}, .first = world.rank()};
    ElasticState elastic(world, State().add("shard", Tensor::zeros({2 / world.size()}), part));
    CHECK(elastic.origin() == ElasticState::Origin::Start);
    CHECK(elastic.went_back() == (world.size() == 1));
    elastic.commit([] {});
  };
  job.generation({0, 1}, rank_main);
  const StderrCapture errors;
  job.generation({1}, rank_main);
  CHECK(errors.read_until("\n") ==
        "rankwise: no survivor has all of \"shard\" as of step 1, so the run starts again from "
        "step 0, because it has no checkpoint\n");
  job.generation({2}, rank_main);
  CHECK(errors.read_until("\n").starts_with("rankwise: only newcomers have survived"));
}

TEST_CASE("ElasticState refuses what it could not restore") {
  const auto commit_once = [](const Shape& shape, std::int64_t samples) {
    return [=](ProcessGroup& world) {
      train::Sampler sampler({.samples = samples, .batch_size = 1});
      ElasticState(world, sampler.state().add("x", Tensor::zeros(shape))).commit([] {});
    };
  };
  ScriptedJob job;
  job.generation({0, 1}, commit_once({2}, 5));
  CHECK_FAILS(MismatchError, "it was float32[2] in an earlier generation, but is float32[3]",
              job.generation({0, 1}, commit_once({3}, 5)));
  CHECK_FAILS(UsageError, "its sampler had 5 samples", job.generation({0, 1}, commit_once({2}, 6)));
  job.generation({0}, commit_once({2}, 5));
  CHECK_FAILS(MismatchError, "internal error: rank 0 has kept step 2, but rank 1 step 1",
              job.generation({0, 1}, commit_once({2}, 5)));

  ScriptedJob other;
  other.generation({0}, [](ProcessGroup& world) {
    const train::Parameter weight{"weight", Tensor::zeros({1})};
    ElasticState elastic(world, State().add({weight}));
    CHECK_FAILS(UsageError, "has made one already", ElasticState(world, State()));
    elastic.commit([] {});
    weight.value.values<float>()[0] = 1;
    CHECK_FAILS(UsageError, "\"weight\" has changed since the last commit", elastic.commit([] {}));
    weight.value.values<float>()[0] = 0;
    CHECK_FAILS(PeerError, "cut", elastic.commit([] { throw PeerError("cut"); }));
  });
  CHECK_FAILS(UsageError, "may be half updated", other.generation({0}, commit_once({2}, 5)));
  CHECK_FAILS(MismatchError, "no rank holds element 1",
              ScriptedJob().generation({0}, [](auto& world) {
                ElasticState(world, State().add("x", Tensor::zeros({1}), train::Part{{2}}));
              }));
  simulate(2, [](ProcessGroup& world) {
    CHECK_FAILS(UsageError, "needs all of them", ElasticState(*world.split(world.rank()), State()));
    CHECK_FAILS(UsageError, "needs at least 3", train::without_spares(world, 3));
  });
}

TEST_CASE("only in an elastic job does a size that does not divide suggest without_spares") {
  const RankMain shard_by_two = [](ProcessGroup& world) {
    train::ShardedDataParallel(world, {}, nullptr, {.shard_size = 2});
  };
  const RankMain contexts_of_two = [](ProcessGroup& world) {
    train::DataParallel(world, {}, {.context_size = 2});
  };
  for (const RankMain& program : {shard_by_two, contexts_of_two}) {
    CHECK_FAILS(UsageError, "without_spares(world, 2)",
                ScriptedJob().generation({0, 1, 2}, program));
    const Caught plain = caught<UsageError>([&] { simulate(3, program); });
    CHECK(plain.text.ends_with("is 2, but must divide the group's 3 members"));
  }
}

TEST_CASE("under run(), ElasticState resumes, and makes no call of its own") {
  const Scratch scratch;
  for (const std::int64_t start : {0, 1}) {
    simulate(2, [&](ProcessGroup& world) {
      Checkpoints checkpoints(world, scratch / "run");
      std::int64_t number = 0;
      const State state = State().add("number", number);
      ElasticState elastic(world, state, &checkpoints);
      CHECK((elastic.origin() == ElasticState::Origin::Checkpoint) == (start == 1));
      const auto before = world.now();
      elastic.commit([&] { ++number; });
      CHECK(world.now() == before);
      CHECK(number == start + 1);
      checkpoints.save(elastic.step(), state);
    });
  }
}

TEST_CASE("generations are one run in a folder of checkpoints") {
  const Scratch scratch;
  const State state = State().add("x", Tensor::zeros({1}));
  const auto save = [&](std::int64_t step) {
    return
        [&, step](ProcessGroup& world) { Checkpoints(world, scratch / "run").save(step, state); };
  };
  simulate(1, save(1));
  ScriptedJob job;
  CHECK_FAILS(train::CheckpointError, "another run has saved it", job.generation({0, 1}, save(2)));
  CHECK_FAILS(train::CheckpointError, "another run has saved it", job.generation({0, 1}, save(2)));
  job.generation({0, 1},
                 [&](auto& world) { Checkpoints(world, scratch / "run").load_latest(state); });
  job.generation({1, 2}, save(2));
  job.generation({2, 3}, save(3));
  job.generation({3}, save(4));
  CHECK(names_in(scratch / "run") == std::vector<std::string>{"000003-step-3", "000004-step-4"});

  simulate(1, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    checkpoints.save(checkpoints.load_latest(state).value() + 1, state);
  });
  CHECK_FAILS(train::CheckpointError, "another run has saved it", job.generation({3}, save(6)));
}

TEST_CASE("a generation takes the lock from a live earlier one, and from no other") {
  const Scratch scratch;
  const train::FolderLock first(scratch / "run", "a test", {"job", 9});
  const train::FolderLock second(scratch / "run", "a test", {"job", 10});
  CHECK(!first.held());
  for (const train::RunGeneration& other : {train::RunGeneration{"job", 9}, {"other", 11}}) {
    CHECK_FAILS(train::CheckpointError, "another run is saving",
                train::FolderLock(scratch / "run", "a test", other));
  }
  CHECK(second.held());
}

TEST_CASE("a pending save does not hold up the next generation" * doctest::test_suite("backends")) {
  if (!one_process() || has_virtual_clock(2)) return;
  const Scratch scratch;
  std::promise<void> recovered;
  const DiskWatch watch(scratch / "run", [go_on = recovered.get_future().share()](
                                             const std::string&, const fs::path& path) {
    if (path.filename() != "rank-00001.safetensors") return 0;
    go_on.wait();
    return 0;
  });
  const auto state_of = [](const ProcessGroup& world) {
    return State().add("x", Tensor::zeros({2 / world.size()}),
                       train::Part{.whole = {2}, .first = world.rank()});
  };
  ScriptedJob job;
  std::promise<void> started;
  const auto first = [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    checkpoints.start_save(1, state_of(world));
    world.rank() == 1 ? started.set_value() : started.get_future().wait();
    if (world.rank() == 0) fail_world(world);
    world.barrier();
  };
  CHECK_FAILS(PeerError, "a rank is lost", job.generation({0, 1}, first));
  job.generation({0}, [&](ProcessGroup& world) {
    recovered.set_value();
    Checkpoints(world, scratch / "run").save(2, state_of(world));
  });
  CHECK(names_in(scratch / "run") == std::vector<std::string>{"000001-step-1", "000002-step-2"});
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
