// Tests preemption within one process. tests/programs/elastic has real processes and their status.

#include <atomic>
#include <csignal>
#include <latch>

#include "train/checkpoint/disk.hpp"
#include "train/checkpoint/stored.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("checkpoints");

/// Resumes from the folder, and sums the steps up to 10, with a save in the background after every
/// third. It calls `before_step` with each step's number.
std::int64_t sum_steps(ProcessGroup& world, const fs::path& folder,
                       const std::function<void(std::int64_t)>& before_step = {}) {
  std::int64_t sum = 0;
  const train::State state = train::State().add("sum", sum);
  train::Checkpoints checkpoints(world, folder, {.keep = 0});
  for (std::int64_t step = checkpoints.load_latest(state).value_or(0); step < 10;) {
    if (before_step) before_step(step + 1);
    sum += max_across(world, ++step);
    if (step % 3 == 0) checkpoints.start_save(step, state);
    checkpoints.save_if_preempted(step, state);
  }
  return sum;
}

std::vector<std::string> saved_steps(const fs::path& folder) {
  return simulate(1, [&](ProcessGroup& world) {
    std::vector<std::string> names;
    for (const fs::path& path : train::Checkpoints(world, folder).list())
      names.push_back(path.filename().string().substr(7));
    return names;
  })[0];
}

bool has_handler(int signal, void (*handler)(int)) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  return action.sa_handler == handler;
}

std::atomic<int> own_handler_calls = 0;
void own_handler(int /*signal*/) { ++own_handler_calls; }

/// Gives the signals their default actions for a test, in place of the test runner's handlers.
class DefaultSignals {
 public:
  DefaultSignals() {
    for (auto& [signal, action] : before_) {
      sigaction(signal, nullptr, &action);
      std::signal(signal, SIG_DFL);
    }
  }
  DefaultSignals(const DefaultSignals&) = delete;
  DefaultSignals& operator=(const DefaultSignals&) = delete;
  ~DefaultSignals() {
    for (const auto& [signal, action] : before_) sigaction(signal, &action, nullptr);
  }

 private:
  std::map<int, struct sigaction> before_{{SIGTERM, {}}, {SIGUSR1, {}}, {SIGUSR2, {}}};
};

TEST_CASE("a signal makes all ranks save one step, and the same process resumes from it") {
  const DefaultSignals defaults;
  for (const char* backend : {"sim", "tcp", "nccl"}) {
    CAPTURE(backend);
    const Scratch scratch;
    const auto signalled = [&](ProcessGroup& world) {
      const Tensor data = Tensor::zeros({1});
      std::optional<CommHandle> in_flight;
      sum_steps(world, scratch / "run", [&](std::int64_t step) {
        if (step != 4) return;
        world.barrier();
        if (world.rank() == 1) std::raise(SIGTERM);
        in_flight = world.iallreduce(data);  // Unwinding its handle must not fail the world.
      });
    };
    CHECK_THROWS_AS(rankwise::run(world_of(backend, 3), signalled), Preempted);
    CHECK(saved_steps(scratch / "run") == std::vector<std::string>{"step-3", "step-4"});
    CHECK(has_handler(SIGTERM, SIG_DFL));
    CHECK(simulate(2, [&](ProcessGroup& world) { return sum_steps(world, scratch / "run"); }) ==
          std::vector<std::int64_t>{55, 55});
  }
}

TEST_CASE("the fault preempt does what a signal does, at any call") {
  int preemptions = 0;
  for (int call = 1; call < 100; call += 9) {
    CAPTURE(call);
    const Scratch scratch;
    const auto train = [&](ProcessGroup& world) { return sum_steps(world, scratch / "run"); };
    Config config = world_of("sim", 3);
    config.sim.faults = {{.kind = Fault::Kind::Preempt, .rank = 2, .at_call = call}};
    try {
      simulate(config, train);
    } catch (const Preempted& preempted) {
      ++preemptions;
      CHECK(std::string(preempted.what()) == "rank 2 was preempted by a simulated fault");
      CHECK(simulate(2, train) == std::vector<std::int64_t>{55, 55});
    }
  }
  CHECK(preemptions >= 8);
}

TEST_CASE("a preempted elastic job saves and ends, whenever another member is lost") {
  bool crashed = true;
  for (int call = 1; crashed; ++call) {
    CAPTURE(call);
    const Scratch scratch;
    Config config = world_of("sim", 3);
    config.sim.faults = {{.kind = Fault::Kind::Preempt, .rank = 2},
                         {.kind = Fault::Kind::Crash, .rank = call % 2, .at_call = call}};
    std::atomic<int> last_size = 0;
    const auto program = [&](ProcessGroup& world, const Generation&) {
      last_size = world.size();
      std::int64_t number = 7;
      train::Checkpoints(world, scratch / "run")
          .save_if_preempted(4, train::State().add("number", number));
    };
    CHECK_THROWS_AS(run_elastic(config, program), Preempted);
    CHECK(saved_steps(scratch / "run").back() == "step-4");
    crashed = last_size == 2;
    CHECK((crashed || call > 10));
  }
}

TEST_CASE("a preempted job does not look finished if its function catches everything") {
  Config config = world_of("sim", 2);
  config.sim.faults = {{.kind = Fault::Kind::Preempt, .rank = 1}};
  for (const bool goes_on : {false, true}) {
    CAPTURE(goes_on);
    std::atomic<int> catches = 0;
    const auto program = [&](ProcessGroup& world) {
      try {
        save_if_preempted(world, [] {});
      } catch (...) {
        ++catches;
      }
      if (goes_on) world.barrier();  // It throws, because the world has ended.
    };
    const auto elastic_program = [&](ProcessGroup& world, const Generation&) { program(world); };
    CHECK_THROWS_AS(simulate(config, program), Preempted);
    CHECK_THROWS_AS(run_elastic(config, elastic_program), Preempted);
    CHECK(catches == 4);
  }
}

TEST_CASE("save_if_preempted does not wait for the GPU") {
  simulate(world_of("sim-virtual", 2), [](ProcessGroup& world) {
    Stream::current(world.device()).launch({.time = std::chrono::seconds(1)}, {});
    save_if_preempted(world, [] {});
    CHECK(world.now() < std::chrono::milliseconds(1));
  });
}

TEST_CASE("preemption keeps the program's own handlers") {
  const DefaultSignals defaults;
  own_handler_calls = 0;
  std::signal(SIGTERM, own_handler);
  std::signal(SIGUSR1, own_handler);
  std::signal(SIGUSR2, SIG_IGN);
  int saves = 0;
  const auto program = [&](ProcessGroup& world) {
    CHECK(has_handler(SIGTERM, own_handler));
    for (const int signal : {SIGUSR1, SIGUSR2, SIGTERM, 0}) {
      CHECK(saves == 0);
      save_if_preempted(world, [&] { ++saves; });
      CHECK(signal != 0);
      std::raise(signal);
    }
  };
  CHECK_THROWS_AS(simulate(1, program), Preempted);
  CHECK(saves == 1);
  CHECK(own_handler_calls == 2);
  CHECK(has_handler(SIGTERM, own_handler));
  CHECK(has_handler(SIGUSR2, SIG_IGN));
}

TEST_CASE("a signal preempts all worlds of the process") {
  const DefaultSignals defaults;
  std::atomic<int> saves = 0;
  std::latch all_watch(2);
  std::latch first_ended(1);
  const auto save = [&] { ++saves; };
  Launched second = launch(world_of("sim", 1), [&](ProcessGroup& world) {
    save_if_preempted(world, save);
    all_watch.count_down();
    first_ended.wait();
    save_if_preempted(world, save);
  });
  const auto first = [&](ProcessGroup& world) {
    save_if_preempted(world, save);
    all_watch.arrive_and_wait();
    std::raise(SIGUSR1);
    save_if_preempted(world, save);
  };
  CHECK_THROWS_AS(simulate(1, first), Preempted);
  first_ended.count_down();
  CHECK_THROWS_AS(second.join(), Preempted);
  CHECK(saves == 2);
}

TEST_CASE(
    "a preempted job saves although its pending save has failed, and reports its own failure") {
  const DefaultSignals defaults;
  const Scratch scratch;
  std::atomic<int> failures = 0;
  const DiskWatch watch(scratch / "run", [&](const std::string&, const fs::path& path) {
    return path.extension() == ".safetensors" && failures-- > 0 ? ENOSPC : 0;
  });
  const auto program = [&](ProcessGroup& world) {
    sum_steps(world, scratch / "run", [](std::int64_t step) {
      if (step == 4) std::raise(SIGTERM);
    });
  };
  failures = 1000;
  CHECK_THROWS_AS(simulate(1, program), train::CheckpointError);
  CHECK(saved_steps(scratch / "run").empty());
  failures = 0;  // The request has stayed.
  CHECK_THROWS_AS(simulate(1, program), Preempted);
  failures = 1;
  CHECK_THROWS_AS(simulate(1, program), Preempted);
  CHECK(saved_steps(scratch / "run") == std::vector<std::string>{"step-1", "step-4"});
}

TEST_CASE("preemption refuses a part of the world, an empty function and an unfit signal") {
  simulate(2, [](ProcessGroup& world) {
    const ProcessGroup alone = world.split(world.rank(), 0).value();
    CHECK_THROWS_AS(save_if_preempted(alone, [] {}), UsageError);
    CHECK_THROWS_AS(save_if_preempted(world, {}), UsageError);
  });
  for (const int signal : {-1, 0, SIGKILL, SIGSEGV, 1000})
    CHECK_THROWS_AS(watch_for_preemption({signal}), UsageError);
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
