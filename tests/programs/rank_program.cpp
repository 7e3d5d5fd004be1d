// A rank program for the tests of real processes. A rank that gets an error prints it, and exits
// with 1; with 3 if the error is its own.
//
//   rank_program sum                 prints "rank R of N: SUM"
//   rank_program bits                checks large reductions, and prints how many segments it has
//   rank_program die-amid-sums RANK  it is killed while large sums are under way, and the others
//                                    check each sum that ends
//   rank_program device              prints "rank R is on DEVICE"
//   rank_program print               prints who it is from another thread, and many long lines
//   rank_program sharing             prints whether symmetric memory is shared
//   rank_program streams             overlaps kernels with calls, for a trace
//   rank_program gpus                prints "N GPUs, NCCL VERSION", if NCCL can make a world
//   rank_program kill-early|kill-late RANK   it is killed in the first call on its device, or while
//                                    streams wait for later ones
//   rank_program freeze-on-device RANK   it stops itself, while the others queue calls on GPUs
//   rank_program throw RANK          that rank throws
//   rank_program kill|exit|freeze RANK   that befalls the rank amid large transfers
//   rank_program exit-late|freeze-late RANK   the same when no call needs it any more
//   rank_program cut RANK COMMAND    it runs the command between two calls
//   rank_program exit-all            every rank calls exit(0) after a barrier
//   rank_program sum-at-exit         every rank calls exit(0), and makes its first call in an exit
//   handler rank_program exit-all-unwaited   the same, but none has waited for an earlier call
//   rank_program exit-early|exit-unwaited RANK   it calls exit(0) before some calls, or their waits
//   rank_program exit-failing RANK   it calls exit(4) when no call needs it any more
//   rank_program fork-kill RANK      it forks a child that lingers, and is then killed
//   rank_program fork-exit RANK      it forks children that exit or return, between two sums
//   rank_program save-exit|save-return|save-mismatch FOLDER   a Process starts a save, and
//                                    neither waits nor closes; the last exits after a mismatch
//   rank_program suspend SECONDS     the last rank suspends the others while they wait for it

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <optional>
#include <random>
#include <rankwise/rankwise.hpp>
#include <rankwise/train/checkpoints.hpp>
#include <set>
#include <sstream>
#include <string>
#include <thread>

#include "rankwise/detail/nccl_library.hpp"

using namespace rankwise;

namespace {

void sum(const ProcessGroup& world) {
  int total = world.rank() + 1;
  world.allreduce(Tensor::wrap(std::span(&total, 1)));
  std::printf("rank %d of %d: %d\n", world.rank(), world.size(), total);
}

/// Returns values that differ enough in size for the order of a sum to show in its bits.
Tensor values_of_rank(int rank, DType dtype) {
  std::minstd_rand random(rank + 1);
  std::vector<float> values(700'001);
  for (float& value : values) value = 1e6F / static_cast<float>(random() % 100'000 + 1) - 20;
  return Tensor::from(values).to(dtype);
}

/// Counts the files of shared memory that the process has mapped.
std::size_t count_segments() {
  std::set<std::string> inodes;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::string field;
    std::istringstream(line) >> field >> field >> field >> field >> field;
    if (line.find("/memfd:rankwise") != std::string::npos) inodes.insert(field);
  }
  return inodes.size();
}

void check_bits(const ProcessGroup& world) {
  for (const DType dtype : {DType::Float32, DType::BFloat16}) {
    std::vector<Tensor> inputs;
    inputs.reserve(world.size());
    for (int rank = 0; rank < world.size(); ++rank) inputs.push_back(values_of_rank(rank, dtype));
    const Tensor expected = Tensor::zeros(inputs[0].shape(), dtype);
    fold(inputs, expected, ReduceOp::Sum);
    const Tensor& own = inputs[world.rank()];
    world.allreduce(own);
    if (std::memcmp(own.data(), expected.data(), own.bytes()) != 0)
      throw std::logic_error("wrong bits");
  }
  // This connects every pair. By its end, the segments of refused connections are gone.
  std::vector<CommHandle> handles;
  for (int peer = 0; peer < world.size(); ++peer) {
    if (peer == world.rank()) continue;
    handles.push_back(world.isend(Tensor::zeros({1}), peer));
    handles.push_back(world.irecv(Tensor::zeros({1}), peer));
  }
  for (CommHandle& handle : handles) handle.wait();
  std::printf("rank %d has the right bits, and %zu segments\n", world.rank(), count_segments());
}

void die_amid_sums(const ProcessGroup& world, int victim) {
  std::vector<Tensor> sums;
  std::vector<CommHandle> handles;
  for (int i = 0; i < 6; ++i) {
    sums.push_back(Tensor::full({1'000'000}, i + 1));
    handles.push_back(world.iallreduce(sums.back()));
  }
  for (int i = 0; i < 6; ++i) {
    handles[i].wait();
    if (world.rank() == victim) std::raise(SIGKILL);
    if (std::ranges::count(sums[i].values<int>(), (i + 1) * world.size()) != sums[i].numel())
      std::puts("wrong sum");
  }
  world.barrier();
}

std::optional<ProcessGroup> world_at_exit;

void sum_at_exit() {
  if (world_at_exit) sum(*world_at_exit);
}

void fork_and_die() {
  if (fork() != 0) std::raise(SIGKILL);
  alarm(120);
  pause();
}

/// The first child ends by exit(), and the second by returning from the rank's function.
void fork_and_go_on(const ProcessGroup& world, int parent) {
  sum(world);
  for (int children = 0; children < 2 && world.rank() == parent; ++children) {
    const pid_t child = fork();
    if (child == 0 && children == 0) std::exit(0);
    if (child == 0) return;
    if (int status = 0; waitpid(child, &status, 0) != child || status != 0)
      throw std::logic_error("a child failed");
  }
  sum(world);
}

/// Rank 0 waits, rank 1 polls, and rank 2 lets a stream wait. The last rank comes only after it has
/// resumed them, so their calls are still open when they wake.
void suspend_others(const ProcessGroup& world, std::chrono::seconds time) {
  using namespace std::chrono_literals;
  const Tensor data = Tensor::zeros({8}, DType::Float32, world.device());
  world.allreduce(data);
  std::vector<int> others =
      world.allgather(Tensor::from(std::vector<int>{getpid()})).to_vector<int>();
  others.pop_back();
  if (world.rank() == world.size() - 1) {
    std::this_thread::sleep_for(300ms);
    for (const int process : others) kill(process, SIGSTOP);
    std::this_thread::sleep_for(time);
    for (const int process : others) kill(process, SIGCONT);
    std::this_thread::sleep_for(300ms);
  }
  CommHandle handle = world.iallreduce(data);
  while (world.rank() == 1 && !handle.test()) std::this_thread::sleep_for(1ms);
  if (world.rank() == 2) handle.wait(Stream::current(world.device()));
  handle.wait();
  sum(world);
}

void fail(const ProcessGroup& world, const std::vector<std::string>& arguments) {
  const std::string how = world.rank() == std::stoi(arguments.at(1)) ? arguments[0] : "";
  world.barrier();
  // NOLINTNEXTLINE(bugprone-command-processor): the test passes a command.
  if (how == "cut" && std::system(arguments.at(2).c_str()) != 0) throw std::logic_error("no cut");
  if (how == "exit-early") std::exit(0);
  if (how == "fork-kill") fork_and_die();
  std::vector<CommHandle> handles(3);
  for (CommHandle& handle : handles) handle = world.iallreduce(Tensor::zeros({4'000'000}));
  if (how == "kill") std::raise(SIGKILL);
  if (how == "exit") _exit(0);
  if (how == "exit-unwaited") std::exit(0);
  if (how == "freeze") std::raise(SIGSTOP);
  for (CommHandle& handle : handles) handle.wait();
  if (how == "throw") throw std::logic_error("out of ideas");
  world.barrier();
  if (how == "exit-late") std::exit(0);
  if (how == "exit-failing") std::exit(4);
  if (how == "freeze-late") std::raise(SIGSTOP);
}

void kill_on_device(const ProcessGroup& world, int victim, bool late) {
  const Stream stream = Stream::current(world.device());
  const Tensor data = Tensor::zeros({20'000}, DType::Float32, world.device());
  world.barrier();
  CommHandle first = world.iallreduce(data);
  if (world.rank() == victim && !late) std::raise(SIGKILL);
  first.wait();
  for (int step = 0; step < 20; ++step) world.iallreduce(data).wait(stream);
  if (world.rank() == victim) std::raise(SIGKILL);
  stream.synchronize();
  world.barrier();
}

void freeze_on_device(const ProcessGroup& world, int victim) {
  const Stream stream = Stream::current(world.device());
  const Tensor data = Tensor::zeros({20'000}, DType::Float32, world.device());
  world.allreduce(data);
  world.barrier();
  if (world.rank() == victim) std::raise(SIGSTOP);
  for (int step = 0; step < 20; ++step) world.iallreduce(data).wait(stream);
  stream.synchronize();
  world.barrier();
}

void print_much(const ProcessGroup& world) {
  std::thread([&] {
    std::optional<this_rank::Scope> scope;  // A process of one rank needs none.
    if (std::getenv("RANK") == nullptr) scope.emplace(world);
    this_rank::print("thread of ", this_rank::rank(), '/', this_rank::size(), ", local ",
                     this_rank::local_rank(), "\n\nthird line\n");
  }).join();
  world.barrier();
  const std::string line(100'000, static_cast<char>('0' + world.rank()));
  for (int i = 0; i < 20; ++i) this_rank::print(line);
}

void print_sharing(const ProcessGroup& world) {
  const bool shared = SymmetricMemory(world, {1}).shared();
  if (world.rank() == 0)
    std::printf("%d ranks %s their symmetric memory\n", world.size(),
                shared ? "share" : "cannot share");
}

void overlap_on_streams(const ProcessGroup& world) {
  const Stream main = Stream::current(world.device());
  const Stream side = Stream::create(world.device());
  const int size = world.size();
  for (int step = 0; step < 3; ++step) {
    const Span span(world, "step");
    const Tensor out = Tensor::zeros({1 << 24}, DType::Float32, world.device());
    const Tensor in = Tensor::zeros({1 << 24}, DType::Float32, world.device());
    main.launch({.name = "multiply", .writes = {out}, .flops = 1e10}, {});
    world.iallreduce(out).wait(main);
    side.launch({.name = "beside", .time = std::chrono::microseconds(100)}, {});
    Batch batch(world);
    batch.send(out, (world.rank() + 1) % size).recv(in, (world.rank() + size - 1) % size);
    batch.submit().wait(side);
  }
  side.synchronize();
}

void act(const ProcessGroup& world, const std::vector<std::string>& arguments) {
  if (arguments.size() >= 2 && arguments[0].starts_with("kill-"))
    return kill_on_device(world, std::stoi(arguments[1]), arguments[0] == "kill-late");
  if (arguments.size() >= 2 && arguments[0] == "freeze-on-device")
    return freeze_on_device(world, std::stoi(arguments[1]));
  if (arguments.size() >= 2 && arguments[0] == "fork-exit")
    return fork_and_go_on(world, std::stoi(arguments[1]));
  if (arguments.size() >= 2 && arguments[0] == "suspend")
    return suspend_others(world, std::chrono::seconds(std::stoi(arguments[1])));
  if (arguments.size() == 1 && arguments[0].starts_with("exit-all")) {
    CommHandle handle = world.iallreduce(Tensor::zeros({1}));
    if (arguments[0] == "exit-all") handle.wait();
    world.barrier();
    std::exit(0);
  }
  if (arguments.size() >= 2 && arguments[0] == "die-amid-sums")
    return die_amid_sums(world, std::stoi(arguments[1]));
  if (arguments.size() >= 2) return fail(world, arguments);
  if (arguments == std::vector<std::string>{"sum-at-exit"}) {
    world_at_exit = world;
    std::exit(0);
  }
  if (arguments == std::vector<std::string>{"bits"}) return check_bits(world);
  if (arguments == std::vector<std::string>{"streams"}) return overlap_on_streams(world);
  if (arguments == std::vector<std::string>{"print"}) return print_much(world);
  if (arguments == std::vector<std::string>{"sharing"}) return print_sharing(world);
  if (arguments != std::vector<std::string>{"device"}) return sum(world);
  std::printf("rank %d is on %s\n", world.rank(), to_string(world.device()).c_str());
}

/// Returns the launcher's config, with hangs and frozen ranks noticed sooner than by default.
Config test_config() {
  Config config = Config::from_environment();
  config.intervals.report = std::chrono::milliseconds(200);
  config.intervals.silence = std::chrono::seconds(3);
  return config;
}

void save_and_leave(const std::string& folder, const std::string& how) {
  Process process(test_config());
  train::Checkpoints checkpoints(process.world(), folder);
  checkpoints.start_save(1, train::State().add("w", Tensor::zeros({1 << 20})));
  if (how == "save-exit") std::exit(0);
  if (how != "save-mismatch") return;
  try {
    process.world().allreduce(Tensor::zeros({1 + process.world().rank()}));
  } catch (const MismatchError&) {
    std::exit(0);
  }
}

void print_gpus() {
  run(Config{.backend = "nccl"}, [](ProcessGroup&) {
    std::printf("%d GPUs, NCCL %s\n", cuda_device_count(),
                nccl::version_text(nccl::library().version()).c_str());
  });
}

}  // namespace

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // The launcher may end it before it exits.
  std::atexit(
      sum_at_exit);  // It runs after the exit handlers of the libraries that a world starts.
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (arguments.size() == 2 && arguments[0].starts_with("save-")) {
      save_and_leave(arguments[1], arguments[0]);
      return 0;
    }
    arguments == std::vector<std::string>{"gpus"}
        ? print_gpus()
        : run(test_config(), [&](ProcessGroup& world) { act(world, arguments); });
    return 0;
  } catch (const PeerError& error) {
    std::printf("PeerError: %s\n", error.what());
  } catch (const Error& error) {
    std::printf("error: %s\nblames:", error.what());
    for (const int rank : error.ranks()) std::printf(" %d", rank);
    std::puts(".");
  } catch (const std::exception& error) {
    std::printf("error: %s\n", error.what());
    return 3;
  }
  return 1;
}
