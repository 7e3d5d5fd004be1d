// Tests saves in the background: that they finish by themselves, that no failure is lost, and that
// they leave the simulator's clock alone. checkpoint_disk_test.cpp kills them at each system call.

#include <atomic>
#include <future>

#include "checkpoint/save/pending_save.hpp"
#include "stderr_capture.hpp"
#include "train/checkpoint/disk.hpp"
#include "train/checkpoint/stored.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("checkpoints");

using train::CheckpointError;
using train::Checkpoints;
using train::State;

State filled_state(const ProcessGroup& world, int step) {
  return numbered_state(world, Tensor::full({6 / world.size()}, step));
}

std::int64_t latest_step(const fs::path& folder) {
  return simulate(1, [&](ProcessGroup& world) { return load_numbered(world, folder); })[0];
}

/// Returns a hook under which the disk is full for one file, while `full` is true.
DiskWatch::Hook full_for(const std::string& file, const std::atomic<bool>& full) {
  return [file, &full](const std::string&, const fs::path& path) {
    return full && path.filename() == file ? ENOSPC : 0;
  };
}

TEST_CASE("start_save returns before the disk, and the checkpoint completes without a call" *
          doctest::test_suite("backends")) {
  const Scratch scratch;
  std::promise<void> trained;
  std::promise<void> committed;
  bool renamed = false;
  const DiskWatch watch(scratch / "run", [&, go_on = trained.get_future().share()](
                                             const std::string& call, const fs::path& path) {
    if (path.extension() == ".safetensors") go_on.wait();
    if (std::exchange(renamed, call == "rename" && fs::exists(path / "manifest.json")))
      committed.set_value();
    return 0;
  });
  run(world_of(3), [&](ProcessGroup& world) {
    const Tensor own = Tensor::full({2}, 1).to(world.device());
    const Tensor replica = tensor({1.5F}).to(world.device());
    std::int64_t number = 1;
    const State state = numbered_state(world, own).add("replica", replica).add("number", number);
    Checkpoints checkpoints(world, broadcast_object(world, scratch / "run", 0));
    CHECK(!checkpoints.wait());
    checkpoints.start_save(1, state);

    world.allreduce(own);
    world.allreduce(replica);
    number = 2;
    if (world.rank() == 0) {
      CHECK(checkpoints.list().empty());
      trained.set_value();
      committed.get_future().wait();
      CHECK(checkpoints.list().size() == 1);
    }
    CHECK(checkpoints.wait().value().filename() == "000001-step-1");
    CHECK(!checkpoints.wait());
    CHECK(checkpoints.load_latest(state) == 1);
    CHECK(own.to_vector<int>() == std::vector{1, 1});
    CHECK(replica.to_vector<float>() == std::vector{1.5F});
    CHECK(number == 1);
  });
}

TEST_CASE("saves in the background write the files that save does, and prune as it does") {
  const Scratch scratch;
  simulate(3, [&](ProcessGroup& world) {
    Checkpoints blocking(world, scratch / "blocking");
    Checkpoints background(world, scratch / "background");
    for (const int step : {1, 2, 3}) {
      // The copy grows, and rank 2 has nothing to write.
      State state;
      if (world.rank() < 2) {
        state.add("own" + std::to_string(world.rank()), sample(DType::Int8, {50 * step}, step));
        state.add("replica", sample(DType::Float64, {step}, step)).add("none", Tensor());
      }
      blocking.save(step, state);
      background.start_save(step, state);
    }
  });
  const std::vector<std::string> kept{"000002-step-2", "000003-step-3"};
  REQUIRE(names_in(scratch / "background") == kept);
  for (const std::string& name : kept) {
    const fs::path expected = scratch / ("blocking/" + name);
    const fs::path actual = scratch / ("background/" + name);
    REQUIRE(names_in(actual) == std::vector<std::string>{"manifest.json", "rank-00000.safetensors",
                                                         "rank-00001.safetensors"});
    for (const std::string& file : names_in(actual))
      CHECK(contents_of(actual / file) == contents_of(expected / file));
  }
}

TEST_CASE("start_save itself refuses replicas that differ") {
  const Scratch scratch;
  simulate(3, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    CHECK_FAILS(MismatchError, "\"loss\": ranks 0 and 2 hold replicas of it that differ",
                checkpoints.start_save(1, State().add("loss", tensor({world.rank() / 2}))));
    CHECK(!checkpoints.wait());
    CHECK(checkpoints.list().empty());
  });
}

TEST_CASE("the next call reports a failed save on all members, once") {
  using Call = std::function<void(Checkpoints&)>;
  const std::vector<Call> calls{
      [](Checkpoints& c) { c.wait(); }, [](Checkpoints& c) { c.start_save(3, {}); },
      [](Checkpoints& c) { c.save(3, {}); }, [](Checkpoints& c) { c.load_latest({}); },
      [](Checkpoints& c) { c.load(c.list().back(), {}); }};
  for (const char* file :
       {"rank-00000.safetensors", "rank-00002.safetensors", "rank-00001.report", "manifest.json"}) {
    const Scratch scratch;
    std::atomic<bool> full = false;
    const DiskWatch watch(scratch / "run", full_for(file, full));
    simulate(3, [&](ProcessGroup& world) {
      Checkpoints checkpoints(world, scratch / "run", {.keep = 1});
      const fs::path good = checkpoints.save(1, filled_state(world, 1));
      full = true;
      for (const Call& call : calls) {
        checkpoints.start_save(2, filled_state(world, 2), at(7));
        const Caught error = caught<CheckpointError>([&] { call(checkpoints); });
        CHECK_SAYS(error, std::string(file) + ": cannot write it: No space left on device");
        CHECK_SAYS(error, "the save of step 2, from Checkpoints::start_save at job.cpp:7");
        CHECK(broadcast_object(world, error.text, 0) == error.text);
        CHECK(!checkpoints.wait());
        CHECK(checkpoints.list() == std::vector{good});
      }
      full = false;
      checkpoints.start_save(4, filled_state(world, 4));
    });
    CHECK(names_in(scratch / "run") == std::vector<std::string>{"000002-step-4"});
  }
}

TEST_CASE("a failed save for which the program never asks ends the run" *
          doctest::test_suite("backends")) {
  if (!one_process()) return;
  for (const char* file : {"rank-00001.safetensors", "manifest.json"}) {
    for (const bool outlives_world : {false, true}) {
      const Scratch scratch;
      const std::atomic<bool> full = true;
      const DiskWatch watch(scratch / "run", full_for(file, full));
      std::array<std::optional<Checkpoints>, 2> objects;
      const auto rank_main = [&](ProcessGroup& world) {
        std::optional<Checkpoints>& checkpoints = objects.at(world.rank());
        checkpoints.emplace(world, scratch / "run").start_save(1, filled_state(world, 1));
        if (!outlives_world) checkpoints.reset();
      };
      CHECK_FAILS(Error, std::string(file) + ": cannot write it: No space left on device",
                  run(world_of(2), rank_main));
      CHECK(names_in(scratch / "run").empty());
    }
  }
}

TEST_CASE("another object reports the failure of one that was destroyed") {
  const Scratch scratch;
  const std::atomic<bool> full = true;
  const DiskWatch watch(scratch / "run", full_for("rank-00001.safetensors", full));
  simulate(2, [&](ProcessGroup& world) {
    Checkpoints(world, scratch / "run").start_save(1, filled_state(world, 1));
    CHECK_FAILS(CheckpointError, "No space left", Checkpoints(world, scratch / "run").save(2, {}));
    Checkpoints(world, scratch / "run").save(2, {});
  });
}

TEST_CASE("two objects on one folder keep their saves in order") {
  const Scratch scratch;
  simulate(2, [&](ProcessGroup& world) {
    Checkpoints first(world, scratch / "run");
    Checkpoints second(world, scratch / "run");
    first.start_save(1, filled_state(world, 1));
    second.start_save(2, filled_state(world, 2));
    CHECK(Checkpoints(world, scratch / "run").load_latest({}) == 2);
    CHECK(first.wait().value().filename() == "000001-step-1");
    CHECK(second.wait().value().filename() == "000002-step-2");
  });
}

TEST_CASE("an exception on any rank lets the pending save finish" *
          doctest::test_suite("backends")) {
  if (!one_process()) return;
  for (const int thrower : {0, 1}) {
    const Scratch scratch;
    const auto rank_main = [&](ProcessGroup& world) {
      Checkpoints checkpoints(world, scratch / "run");
      checkpoints.start_save(1, filled_state(world, 1));
      world.barrier();
      if (world.rank() == thrower) throw UsageError("the loss is NaN");
      world.barrier();
    };
    CHECK_FAILS(UsageError, "the loss is NaN", run(world_of(2), rank_main));
    CHECK(latest_step(scratch / "run") == 1);
  }
}

TEST_CASE("a failed save does not hide the exception that ends the run, and is printed") {
  const Scratch scratch;
  const std::atomic<bool> full = true;
  const DiskWatch watch(scratch / "run", full_for("manifest.json", full));
  const StderrCapture capture;
  CHECK_FAILS(UsageError, "the loss is NaN", simulate(1, [&](ProcessGroup& world) {
                Checkpoints checkpoints(world, scratch / "run");
                checkpoints.start_save(1, filled_state(world, 1), at(7));
                throw UsageError("the loss is NaN");
              }));
  CHECK_SAYS(Caught{capture.read_until("job.cpp:7.\n")}, "No space left on device");
}

TEST_CASE("rank 0 gives up on a member that was lost before it finished its file") {
  const Scratch scratch;
  train::RunFolder run(train::resolved(scratch / "run"));
  const auto lock = run.lock_for_save(1, false, "a test");
  const fs::path temp_folder = train::create_temp_folder(lock->private_folder());
  const train::PendingSave lost({.member = 1, .temp_folder = temp_folder, .pieces = {{"w"}}});
  train::PendingSave root({.temp_folder = temp_folder});
  root.set_commit({&run, lock, 2, {1}});
  root.start();
  const std::exception_ptr error = root.finish_alone([] { return 1ms; });
  REQUIRE(error != nullptr);
  CHECK_FAILS(CheckpointError, "member 1 has not finished its file", std::rethrow_exception(error));
  CHECK(!fs::exists(temp_folder));
  CHECK(train::list_committed(run.path()).empty());
}

TEST_CASE("an exception ends the world without waiting for the disk") {
  const Scratch scratch;
  std::promise<void> told;
  const DiskWatch watch(scratch / "run", [go_on = told.get_future().share()](const std::string&,
                                                                             const fs::path& path) {
    if (path.filename() == "rank-00001.safetensors") go_on.wait();
    return 0;
  });
  const auto rank_main = [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    checkpoints.start_save(1, filled_state(world, 1));
    world.barrier();
    if (world.rank() == 1) throw UsageError("the loss is NaN");
    CHECK_FAILS(PeerError, "the loss is NaN", (world.barrier(), world.barrier()));
    told.set_value();
  };
  CHECK_FAILS(UsageError, "the loss is NaN", run(world_of("tcp", 2), rank_main));
  CHECK(latest_step(scratch / "run") == 1);
}

TEST_CASE("a virtual GPU's clock shows the copy, and nothing of the disk") {
  const auto times = [](const std::function<void(Checkpoints&, const State&, const Tensor&)>& use) {
    const Scratch scratch;
    return simulate(world_of("sim-virtual", 2), [&](ProcessGroup& world) {
      const Tensor own = Tensor::zeros({1 << 20}, DType::Int32, world.device());
      const train::Part part{.whole = {2 << 20}, .first = world.rank() << 20};
      Checkpoints checkpoints(world, scratch / "run");
      const auto start = world.now();
      use(checkpoints, State().add("w", own, part), own);
      return world.now() - start;
    });
  };
  const auto save = [](Checkpoints& checkpoints, const State& state, const Tensor&) {
    checkpoints.start_save(1, state);
  };
  const auto copy = times([](auto&, auto&, const Tensor& own) { own.to(Device::cpu()); });
  const auto calls = times([](Checkpoints& c, auto&, auto&) { c.start_save(1, {}); });
  const auto saving = times(save);
  CHECK(saving == times(save));
  CHECK(saving[0] >= copy[0]);
  CHECK(saving[0] < 1.1 * copy[0] + calls[0]);
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
