// Tests what happens when a rank calls exit() or fork(). Each exit runs in a child process, whose
// status and standard error the test reads.

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <future>
#include <iostream>
#include <iterator>
#include <map>
#include <thread>

#include "core/trace/traced.hpp"
#include "library/await_at_exit.hpp"
#include "scratch.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

int exit_status_of(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

void fork_a_child_that_exits() {
  const pid_t child = fork();
  if (child == 0) std::quick_exit(0);
  if (exit_status_of(child) != 0) _exit(98);
}

void exit_with_buffered_output() {
  std::ios::sync_with_stdio(false);
  std::clog << "last words";
  std::exit(2);
}

/// The abort cannot end before exit() has begun. The first handler stands for CUDA's shutdown.
void exit_amid_an_abort() {
  static std::promise<void> exiting;
  static std::atomic<bool> abort_ended = false;
  std::atexit([] { std::fputs(abort_ended ? "the abort has ended\n" : "too early\n", stderr); });
  std::packaged_task<void()> abort([exit = exiting.get_future()] {
    exit.wait();
    abort_ended = true;
  });
  std::vector<std::future<void>> aborts;
  aborts.push_back(abort.get_future());
  std::thread(std::move(abort)).detach();
  nccl::await_at_exit(std::move(aborts));
  std::atexit([] { exiting.set_value(); });
  std::exit(7);
}

// Only end_of_world() runs this case, in a process of its own.
TEST_CASE("child process in which rank 2 exits" * doctest::skip()) {
  const std::map<std::string, void (*)()> ways{
      {"exit(0)", [] { std::exit(0); }},
      {"exit(7)", [] { std::exit(7); }},
      {"exit(256)", [] { std::exit(256); }},
      {"quick_exit(0)", [] { std::quick_exit(0); }},
      {"thread", [] { std::thread([] { std::exit(0); }).join(); }},
      {"buffered", exit_with_buffered_output},
      {"fork", fork_a_child_that_exits}};
  const char* const way = std::getenv("WAY_TO_EXIT");
  const char* const trace = std::getenv("TRACE_AT_EXIT");
  if (way == nullptr || trace == nullptr) return;
  if (way == std::string("abort")) exit_amid_an_abort();  // Its world has ended already.
  Config config = world_of(3);
  config.trace = trace;
  run(config, [leave = ways.at(way)](ProcessGroup& world) {
    world.barrier();
    if (world.rank() == 2) leave();
    world.barrier();
  });
}

struct ProcessEnd {
  int status;
  Caught errors;
};

/// Starts this program again for the case above. A plain fork would not do, because ThreadSanitizer
/// lets no forked child start threads.
ProcessEnd end_of_world(const std::string& backend, const std::string& way,
                        const std::string& trace = "") {
  const Scratch scratch;
  const std::filesystem::path log = scratch / "stderr";
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  std::array<std::string, 7> words{"env",
                                   "WAY_TO_EXIT=" + way,
                                   "TRACE_AT_EXIT=" + trace,
                                   std::filesystem::read_symlink("/proc/self/exe"),
                                   "--backend=" + backend,
                                   "--no-skip",
                                   "--test-case=child process in which rank 2 exits"};
  std::vector<char*> arguments(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  pid_t child = 0;
  const int error = posix_spawnp(&child, "env", &files, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  REQUIRE(error == 0);
  const int status = exit_status_of(child);
  std::ifstream file(log);
  return {status, {{std::istreambuf_iterator<char>(file), {}}}};
}

TEST_CASE("a rank that exits among threads is named, and its process fails") {
  for (const std::string backend : {"sim", "tcp", "mailbox"}) {
    const ProcessEnd end = end_of_world(backend, "exit(0)");
    CHECK(end.status == 1);
    CHECK_SAYS(end.errors, "rank 2 called exit()");
  }
  CHECK(end_of_world("sim", "exit(7)").status == 7);
  CHECK(end_of_world("sim", "exit(256)").status == 1);
  CHECK_SAYS(end_of_world("sim", "buffered").errors, "last words");

  const ProcessEnd quick = end_of_world("sim", "quick_exit(0)");
  CHECK(quick.status == 1);
  CHECK_SAYS(quick.errors, "rank 2 called quick_exit()");

  const ProcessEnd helper = end_of_world("sim", "thread");
  CHECK(helper.status == 1);
  CHECK_SAYS(helper.errors, "a thread of rank 2 called exit()");
}

TEST_CASE("a rank that calls exit() leaves the events that its process had") {
  const Traced config(world_of("sim", 3));
  CHECK(end_of_world("sim", "exit(7)", config.trace).status == 7);
  CHECK(!config.events("name", "barrier").empty());
}

TEST_CASE("a process waits for NCCL's aborts before CUDA shuts down") {
  const ProcessEnd end = end_of_world("sim", "abort");
  CHECK(end.status == 7);
  CHECK_SAYS(end.errors, "the abort has ended");
}

TEST_CASE("a child that a rank forks exits with its own status, unreported") {
  const ProcessEnd end = end_of_world("sim", "fork");
  CHECK(end.status == 0);
  CHECK_FALSE(end.errors.has("called"));
}

TEST_CASE("a forked child makes no calls, and drops its handles without touching the world") {
  for (const std::string backend : {"sim", "tcp"}) {
    // Rank 1 stands still meanwhile, so that the child inherits no lock of ASan's allocator.
    std::promise<void> peer_is_idle;
    std::promise<void> child_has_ended;
    const std::future<void> idle = peer_is_idle.get_future();
    const std::future<void> ended = child_has_ended.get_future();
    rankwise::run(world_of(backend, 2), [&](ProcessGroup& world) {
      const Tensor data = tensor({world.rank()});
      if (world.rank() == 1) {
        peer_is_idle.set_value();
        ended.wait();
        return world.send(data, 0);
      }
      CommHandle handle = world.irecv(data, 1);
      idle.wait();
      const pid_t child = fork();
      if (child == 0) {
        handle = CommHandle();
        _exit(caught<UsageError>([&] { world.barrier(); }).has("forked child of rank 0") ? 0 : 1);
      }
      CHECK(exit_status_of(child) == 0);
      child_has_ended.set_value();
      handle.wait();
      CHECK(data.to_vector<int>() == std::vector{1});
    });
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
