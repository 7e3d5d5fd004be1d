// Tests several runs on one folder: new runs, runs at once, and runs that are stopped or killed.

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <future>

#include "checkpoint/folder/folder_lock.hpp"
#include "source_tree.hpp"
#include "train/checkpoint/disk.hpp"
#include "train/checkpoint/stored.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("checkpoints");

using train::CheckpointError;
using train::Checkpoints;
using FolderNames = std::vector<std::string>;

/// Runs another world of one rank to its end, also from within a rank.
void another_run(const std::function<void(ProcessGroup&)>& rank_main) {
  std::async(std::launch::async, [&] { simulate(1, rank_main); }).get();
}

train::State state_at(const ProcessGroup& world, int step) {
  return numbered_state(world, Tensor::full({6 / world.size()}, step));
}

TEST_CASE("a run that has not resumed cannot save into another run's folder") {
  const Scratch scratch;
  const fs::path folder = scratch / "run";
  another_run([&](ProcessGroup& world) { save_numbered(world, folder, 100); });
  simulate(2, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, folder, {.keep = 1});
    CHECK_THROWS_AS(checkpoints.load_latest(train::State().add("x", tensor({1}))), CheckpointError);
    for (const int step : {50, 100, 200}) {
      const Caught error = caught<CheckpointError>([&] { checkpoints.save(step, {}, at(9)); });
      CHECK_SAYS(error, "job.cpp:9");
      CHECK_SAYS(error, "resume from it with load_latest(), or name another folder");
      CHECK_SAYS(error, "call load_latest({}) on it");
    }
    CHECK(names_in(folder) == FolderNames{"000001-step-100"});
    Checkpoints(world, folder / "../run/").load_latest({});
    checkpoints.save(200, {});
  });
  CHECK(names_in(folder) == FolderNames{"000002-step-200"});
}

TEST_CASE("a run that goes back keeps the checkpoints that it left behind, after restarts too") {
  const Scratch scratch;
  const fs::path folder = scratch / "run";
  another_run([&](ProcessGroup& world) {
    const fs::path older = save_numbered(world, folder, 5);
    save_numbered(world, folder, 9);
    CHECK_FAILS(CheckpointError, "later than step 6", save_numbered(world, folder, 6));
    CHECK_FAILS(CheckpointError, "it is one checkpoint", load_numbered(world, older));
  });
  another_run([&](ProcessGroup& world) {
    Checkpoints checkpoints(world, folder);
    checkpoints.load(folder / "000001-step-5", {});
    for (const int step : {6, 10}) checkpoints.save(step, state_at(world, step));
  });
  CHECK(names_in(folder) == FolderNames{"000002-step-9", "000003-step-6", "000004-step-10"});
  another_run([&](ProcessGroup& world) { resume_and_save(world, folder, 11, 1); });
  CHECK(names_in(folder) == FolderNames{"000002-step-9", "000005-step-11"});
}

TEST_CASE("a run that goes back to its own checkpoint keeps that one before its later ones") {
  const Scratch scratch;
  another_run([&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    const fs::path older = checkpoints.save(5, {});
    checkpoints.save(9, {});
    checkpoints.load(older, {});
    const fs::path next = checkpoints.save(6, {});
    CHECK(checkpoints.list() == std::vector{older, next});
  });
}

TEST_CASE("a run that resumes and then goes back keeps the earlier attempt's later checkpoints") {
  const Scratch scratch;
  const fs::path folder = scratch / "run";
  another_run([&](ProcessGroup& world) {
    for (const int step : {5, 9}) save_numbered(world, folder, step);
  });
  another_run([&](ProcessGroup& world) {
    Checkpoints checkpoints(world, folder);
    checkpoints.load_latest({});
    checkpoints.load(checkpoints.list().front(), {});
    for (const int step : {9, 10, 11}) checkpoints.save(step, {});
  });
  CHECK(names_in(folder) == FolderNames{"000002-step-9", "000004-step-10", "000005-step-11"});
}

TEST_CASE("a step that is saved twice does not push out an earlier step") {
  const Scratch scratch;
  another_run([&](ProcessGroup& world) {
    for (const int step : {10, 20, 20}) save_numbered(world, scratch / "run", step);
  });
  CHECK(names_in(scratch / "run") == FolderNames{"000001-step-10", "000003-step-20"});
}

TEST_CASE("members that name different folders are told so") {
  const Scratch scratch;
  simulate(2, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / (world.rank() == 0 ? "one" : "other"));
    const Caught error =
        caught<CheckpointError>([&] { checkpoints.save(1, state_at(world, 1), at(9)); });
    CHECK_SAYS(error, "job.cpp:9");
    CHECK_SAYS(error, "must name the same folder");
  });
}

TEST_CASE("a folder of release 0.1.0 resumes, and is pruned") {
  const Scratch scratch;
  const fs::path folder = scratch / "run";
  const fs::path stored = source_path("tests/stored/checkpoint-v1/000001-step-3");
  fs::create_directories(folder / "partial-0123456789abcdef");
  for (const char* name : {"000001-step-2", "000002-step-3"}) fs::copy(stored, folder / name);
  another_run([&](ProcessGroup& world) { resume_and_save(world, folder, 4); });
  CHECK(names_in(folder) == FolderNames{"000002-step-3", "000003-step-4"});
}

TEST_CASE("a second run may read a live run's folder, and may save once that has ended") {
  const Scratch scratch;
  const fs::path folder = scratch / "run";
  std::optional<Checkpoints> outlives_its_world;
  simulate(1, [&](ProcessGroup& first) {
    outlives_its_world.emplace(first, folder).save(1, state_at(first, 1));
    another_run([&](ProcessGroup& second) {
      CHECK(load_numbered(second, folder) == 1);
      CHECK_FAILS(CheckpointError, "another run is saving into it",
                  save_numbered(second, folder, 2));
    });
    save_numbered(first, folder, 3);
  });
  CHECK(names_in(folder) == FolderNames{"000001-step-1", "000002-step-3"});
  another_run([&](ProcessGroup& world) { resume_and_save(world, folder, 4); });
}

TEST_CASE("of the runs that take a lock at once, one gets it") {
  const Scratch scratch;
  std::vector<std::future<std::shared_ptr<train::FolderLock>>> attempts(4);
  for (auto& attempt : attempts) {
    attempt = std::async(std::launch::async, [&] {
      return std::make_shared<train::FolderLock>(train::resolved(scratch / "run"), "a test");
    });
  }
  for (auto& attempt : attempts) attempt.wait();
  std::vector<std::shared_ptr<train::FolderLock>> locks;
  for (auto& attempt : attempts) {
    try {
      locks.push_back(attempt.get());
    } catch (const CheckpointError& error) {
      CHECK_SAYS(Caught{error.what()}, "another run is saving into it");
    }
  }
  REQUIRE(locks.size() == 1);
  CHECK(locks[0]->held());
}

TEST_CASE("a forked child does not release its parent's lock") {
  const Scratch scratch;
  train::FolderLock lock(train::resolved(scratch / "run"), "a test");
  const pid_t child = fork();
  if (child == 0) {
    lock.release();
    _exit(0);
  }
  REQUIRE(waitpid(child, nullptr, 0) == child);
  CHECK(lock.held());
}

/// Makes the lock in `folder` name another process as its holder.
void change_lock_owner(const fs::path& folder, pid_t process) {
  const fs::path owner = fs::directory_iterator(folder / ".rankwise-lock")->path() / "owner";
  const std::string text = contents_of(owner);
  overwrite(owner, std::to_string(process) + text.substr(text.find('\n')));
}

/// A child process that is stopped for as long as this object lives.
struct StoppedProcess {
  StoppedProcess() {
    if (id == 0) _exit(raise(SIGSTOP));
    REQUIRE(id > 0);
    waitpid(id, nullptr, WUNTRACED);
  }
  StoppedProcess(const StoppedProcess&) = delete;
  StoppedProcess& operator=(const StoppedProcess&) = delete;
  ~StoppedProcess() {
    kill(id, SIGKILL);
    waitpid(id, nullptr, 0);
  }

  pid_t id = fork();
};

TEST_CASE("a stopped or dead run does not block a new attempt, and is refused when it wakes") {
  const StoppedProcess stopped;
  for (const pid_t holder : {stopped.id, StoppedProcess().id}) {
    const Scratch scratch;
    const fs::path folder = scratch / "run";
    simulate(1, [&](ProcessGroup& world) {
      Checkpoints checkpoints(world, folder);
      checkpoints.save(10, {});
      change_lock_owner(folder, holder);
      another_run([&](ProcessGroup& attempt) {
        for (const int step : {200, 300}) resume_and_save(attempt, folder, step);
      });
      for (const int step : {40, 400})
        CHECK_FAILS(CheckpointError, "this run is out of date", checkpoints.save(step, {}));
    });
    CHECK(names_in(folder) == FolderNames{"000002-step-200", "000003-step-300"});
  }
}

TEST_CASE("a run that loses its lock at any instant of a save changes nothing more") {
  int calls = 0;
  for (bool lost = true; lost; ++calls) {
    const Scratch scratch;
    const fs::path folder = scratch / "run";
    FolderNames at_loss;
    simulate(1, [&](ProcessGroup& world) {
      Checkpoints checkpoints(world, folder, {.keep = 1});
      checkpoints.save(1, state_at(world, 1));
      int remaining = calls;
      const DiskWatch watch(folder, [&](const std::string&, const fs::path&) {
        if (remaining-- != 0) return 0;
        fs::remove_all(folder / ".rankwise-lock");
        at_loss = names_in(folder);
        return 0;
      });
      try {
        checkpoints.save(2, state_at(world, 2));
      } catch (const CheckpointError& error) {
        CHECK_SAYS(Caught{error.what()}, "another run has taken it over");
      }
    });
    lost = !at_loss.empty();
    if (lost) CHECK(names_in(folder) == at_loss);
  }
  CHECK(calls > 8);
}

TEST_CASE("a run is out of date if its folder was emptied, and another run saved the same step") {
  const Scratch scratch;
  simulate(1, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    checkpoints.save(1, {});
    fs::remove_all(scratch / "run");
    another_run([&](ProcessGroup& other) { save_numbered(other, scratch / "run", 1); });
    CHECK_FAILS(CheckpointError, "this run is out of date", checkpoints.save(2, {}));
  });
}

TEST_CASE("the lock of a run on another host is broken once its heartbeat has stopped") {
  const Scratch scratch;
  const fs::path holder = scratch / "run/.rankwise-lock/0123456789abcdef";
  fs::create_directories(holder);
  overwrite(holder / "owner", "1\nnode7\nanother boot\n" + holder.string());
  another_run([&](ProcessGroup& world) { save_numbered(world, scratch / "run", 1); });
  CHECK(names_in(scratch / "run") == FolderNames{"000001-step-1"});
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
