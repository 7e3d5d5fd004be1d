// A small training loop for the tests with real processes, and for scripts/elastic-soak. Its
// weights are whole numbers, so they depend on the steps that were made, and not on the world's
// size. It runs until the file "stop" exists. Its arguments have the form NAME=NUMBER:
//
//   steps=N            It ends after N steps instead, and does not pause between them.
//   plain=1, plain=2   It calls run(), or makes a Process, in place of run_elastic().
//   save=1             It calls save_if_preempted(). With save=2, it also watches from the start,
//                      and then sends itself SIGHUP, which it has named. With save=3, it sends
//                      itself SIGTERM during the save.
//   die-at-start=P     Process P kills itself before it starts a world.
//   die-in-step=P      It does so in step 5.
//   die-in-recovery=P  It does so when it learns of a loss.
//   die-on-return=P    It does so at the start of its second generation.
//   die-in-save=P      It does so while it saves.
//   throw=P            It throws in step 5.
//   mismatch=P         It passes another shape in step 5.
//   linger=P           When the job has ended, it waits for the file "leave".
//   upload=P           It catches Preempted, and waits for that file too.
//
// With the one argument "two-worlds", it only signals a forked child, and then preempts two
// simulated worlds.

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <latch>
#include <map>
#include <rankwise/rankwise.hpp>
#include <rankwise/train/optimizers.hpp>
#include <string>
#include <thread>

namespace {

using namespace rankwise;
using namespace std::chrono_literals;

constexpr int kSamples = 8;
constexpr int kWeights = 64;

/// Returns the sum of the gradients of the samples that this rank has in the step.
std::vector<float> local_gradient(const ProcessGroup& world, std::int64_t step) {
  std::vector<float> sum(kWeights);
  for (int sample = world.rank(); sample < kSamples; sample += world.size()) {
    for (int i = 0; i < kWeights; ++i)
      sum[i] += static_cast<float>((step * step + step * i + sample * (i + 3)) % 19 - 9);
  }
  return sum;
}

/// What a process keeps from one generation to the next.
class Trainer {
 public:
  Trainer(int argc, char** argv) {
    for (const std::string& word : std::vector<std::string>(argv + 1, argv + argc))
      options_[word.substr(0, word.find('='))] = std::stoi(word.substr(word.find('=') + 1));
    for (const char* name : {"RANK", "RANKWISE_PROCESS"}) {
      if (const char* value = std::getenv(name)) process_ = std::stoi(value);
    }
  }

  void start() {
    std::printf("process %d has the id %d\n", process_, getpid());
    die_if("die-at-start");
    if (option("save") == 2) {
      watch_for_preemption({SIGHUP});
      std::raise(SIGHUP);
    }
    Config config = Config::from_environment();
    config.intervals.report = 200ms;
    config.intervals.silence = 3s;
    if (option("plain") == 1) {
      try {
        run(config, [&](ProcessGroup& world) { train(world); });
      } catch (const Preempted&) {
        if (is_chosen("upload")) await_leave();
        throw;
      }
    } else if (option("plain") == 2) {
      train(Process(config).world());
    } else {
      run_elastic(config, [&](ProcessGroup& world, const Generation&) { train_generation(world); });
    }
    if (weights_.numel() > 0) std::printf("process %d finished %s\n", process_, summary().c_str());
    if (is_chosen("linger")) await_leave();
  }

 private:
  void await_leave() const {
    while (!std::filesystem::exists("leave")) std::this_thread::sleep_for(10ms);
    std::printf("process %d leaves\n", process_);
  }

  int option(const std::string& name) const {
    return options_.contains(name) ? options_.at(name) : -1;
  }
  bool is_chosen(const std::string& name) const { return option(name) == process_; }
  void die_if(const std::string& name) const {
    if (is_chosen(name)) std::raise(SIGKILL);
  }

  std::string summary() const {
    std::uint64_t digest = 0;
    for (const float weight : weights_.to_vector<float>())
      digest = digest * 1000003 + static_cast<std::uint64_t>(static_cast<std::int64_t>(weight));
    return "steps=" + std::to_string(step_) + " weights=" + std::to_string(digest);
  }

  void train_generation(ProcessGroup& world) {
    if (generations_++ > 0) die_if("die-on-return");
    try {
      train(world);
    } catch (const PeerError&) {
      die_if("die-in-recovery");
      throw;
    }
  }

  /// Gives rank 0's state to the newcomers, and checks that the survivors have the same.
  void share_state(ProcessGroup& world) {
    const bool is_founder = std::getenv("RANKWISE_JOIN") == nullptr;
    if (weights_.numel() == 0 && world.rank() == 0) {
      if (!is_founder) throw std::runtime_error("no member has the state");
      weights_ = Tensor::zeros({kWeights}).to(world.device());
    }
    const std::vector<float> own =
        weights_.numel() > 0 ? weights_.to_vector<float>() : std::vector<float>();
    auto [step, weights] = broadcast_object(world, std::pair(step_, own), 0);
    if (!own.empty() && (step != step_ || weights != own))
      throw std::runtime_error("the survivors differ, and this one has " + summary());
    step_ = step;
    weights_ = Tensor::wrap(std::span(weights)).clone().to(world.device());
  }

  bool is_done(const ProcessGroup& world) const {
    if (option("steps") >= 0) return step_ >= option("steps");
    std::this_thread::sleep_for(5ms);
    return max_across(world, std::filesystem::exists("stop") ? 1 : 0) == 1;
  }

  void save(const ProcessGroup& world) const {
    die_if("die-in-save");
    if (option("save") == 3) std::raise(SIGTERM);
    world.barrier();
    std::printf("process %d saved %s\n", process_, summary().c_str());
  }

  void train(ProcessGroup& world) {
    share_state(world);
    std::string processes;
    for (const int process : allgather_object(world, process_))
      processes += " " + std::to_string(process);
    const Tensor gradient = Tensor::zeros({kWeights}).to(world.device());
    train::Sgd optimizer({{"weights", weights_, gradient}}, {.learning_rate = 1});

    for (bool first = true; !is_done(world); first = false) {
      if (step_ == 5) die_if("die-in-step");
      if (step_ == 5 && is_chosen("throw")) throw std::runtime_error("out of ideas");
      std::vector<float> local = local_gradient(world, step_);
      gradient.copy_from(Tensor::wrap(std::span(local)));
      world.allreduce(step_ == 5 && is_chosen("mismatch") ? gradient.slice(0, 1) : gradient);
      commit(world, [&] {
        optimizer.step();
        ++step_;
      });
      if (option("save") > 0) save_if_preempted(world, [&] { save(world); });
      if (first && world.rank() == 0) {
        const auto now = std::chrono::system_clock::now().time_since_epoch();
        std::printf("processes%s have committed a step at %lld\n", processes.c_str(),
                    static_cast<long long>(now / 1us));
      }
      admit_newcomers(world);
    }
  }

  std::map<std::string, int> options_;
  int process_ = 0;
  int generations_ = 0;
  std::int64_t step_ = 0;
  Tensor weights_;
};

/// Says whether SIGTERM still kills a child that a watching process has forked, as a loader of
/// data.
void signal_forked_child() {
  watch_for_preemption();
  const pid_t child = fork();
  if (child == 0) _exit(std::raise(SIGTERM));
  int status = 0;
  waitpid(child, &status, 0);
  std::puts(WIFSIGNALED(status) ? "the child was killed" : "the child has lived on");
}

/// The first world saves and ends while the second is still slow to save. Preempted leaves a
/// noexcept function here, which a compiler may treat differently from one that nothing catches.
void preempt_two_worlds() noexcept {  // NOLINT(bugprone-exception-escape)
  static std::latch watching(1);
  static std::latch first_saved(1);
  const auto second = [](ProcessGroup& world) {
    save_if_preempted(world, [] {});
    watching.count_down();
    first_saved.wait();
    try {
      save_if_preempted(world, [] {
        std::this_thread::sleep_for(100ms);
        std::puts("the second world has saved");
      });
    } catch (const Preempted&) {
      for (;;) pause();
    }
  };
  try {
    std::thread([=] { simulate(1, second); }).detach();
    watching.wait();
    std::raise(SIGTERM);
    simulate(
        1, [](ProcessGroup& world) { save_if_preempted(world, [] { first_saved.count_down(); }); });
  } catch (const std::exception& error) {
    std::printf("error: %s\n", error.what());
  }
}

}  // namespace

// Nothing catches Preempted here, as in most programs.
int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    if (argc == 2 && std::string(argv[1]) == "two-worlds") {
      signal_forked_child();
      preempt_two_worlds();
    }
    Trainer(argc, argv).start();
    return 0;
  } catch (const PeerError& error) {
    std::printf("PeerError: %s\n", error.what());
  } catch (const Error& error) {
    std::printf("error: %s\n", error.what());
  } catch (const std::exception& error) {
    std::printf("error: %s\n", error.what());
    return 3;
  }
  return 1;
}
