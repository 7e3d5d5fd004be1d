// Tests what becomes of a trace file when runs follow each other, and when they end badly.

#include <rankwise/explore.hpp>
#include <set>
#include <thread>

#include "core/trace/traced.hpp"
#include "rankwise/detail/util/lock_file.hpp"
#include "source_tree.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("timing");

std::string files_beside(const std::filesystem::path& file) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(file.parent_path()))
    names.insert(entry.path().filename());
  std::string text;
  for (const std::string& name : names) text += name + ' ';
  return text;
}

void await_text(const Traced& config, const std::string& text) {
  while (config.text().find(text) == std::string::npos) std::this_thread::sleep_for(10ms);
}

TEST_CASE("the trace of each failed run is kept, and that of a good run is replaced") {
  for (const char* backend : {"sim", "tcp", "nccl"}) {
    INFO(std::string(backend));
    const Traced config(world_of(backend, 2));
    for (const std::string reason : {"first", "", "", "second", ""}) {
      const auto attempt = [&](ProcessGroup& world) {
        if (world.rank() == 1 && !reason.empty()) throw UsageError(reason);
      };
      if (reason.empty()) {
        run(config, attempt);
      } else {
        CHECK_FAILS(UsageError, reason, run(config, attempt));
      }
    }
    CHECK(files_beside(config.trace) == "run.attempt-1.json run.attempt-2.json run.json ");
    CHECK(cli::read_timeline(config.scratch / "run.attempt-1.json").failure ==
          "rank 1 failed: first");
    CHECK(cli::read_timeline(config.scratch / "run.attempt-2.json").failure ==
          "rank 1 failed: second");
    CHECK(cli::read_timeline(config.trace).failure.empty());
  }
}

TEST_CASE("a trace is written through a symbolic link, whether or not its target exists") {
  const Traced config(slow_cluster(1));
  std::filesystem::create_symlink("target.json", config.trace);
  for (int runs = 0; runs < 2; ++runs) {
    run(config, [](ProcessGroup&) {});
    CHECK(std::filesystem::is_symlink(config.trace));
    CHECK(cli::read_timeline(config.scratch / "target.json").failure.empty());
  }
  std::filesystem::remove(config.scratch / "target.json");
  std::filesystem::create_symlink("run.json", config.scratch / "target.json");
  CHECK_FAILS(ConfigError, "Too many levels", run(config, [](ProcessGroup&) {}));
}

TEST_CASE("a trace that does not say how its run ended is kept") {
  const Traced config(slow_cluster(1));
  const std::string stored = source_path("tests/stored/trace-v1.json");
  std::filesystem::copy_file(stored, config.trace);
  run(config, [](ProcessGroup&) {});
  CHECK(contents_of(config.scratch / "run.attempt-1.json") == contents_of(stored));
}

TEST_CASE("the crashes that explore() plans leave no traces behind") {
  const Traced config(slow_cluster(2));
  explore({.config = config, .seeds = 0, .crashes = true},
          [](ProcessGroup& world) { world.barrier(); });
  CHECK(files_beside(config.trace) == "run.json ");
}

TEST_CASE("a simulation writes while it runs, and its trace does not depend on when") {
  const Traced config(slow_cluster(3));
  std::vector<std::string> texts;
  for (const bool pauses : {true, false}) {
    run(config, [&](ProcessGroup& world) {
      for (int step = 1; step <= 40; ++step) {
        world.barrier(at(step));
        if (pauses && step == 20 && world.rank() == 2) await_text(config, "job.cpp:20");
      }
    });
    texts.push_back(config.text());
  }
  CHECK(texts[0] == texts[1]);
  CHECK(config.events("name", "barrier").size() == 120);

  // A write that a signal cuts short ends at a page's boundary, so no event may cross one.
  for (std::size_t page = 4096; page + 4 < texts[0].size(); page += 4096)
    CHECK(Json::accept(texts[0].substr(0, page) + "]}"));
}

TEST_CASE("a writer that was killed within an append does not spoil the later ones") {
  const Traced config(world_of("tcp", 1));
  run(config, [&](ProcessGroup& world) {
    int line = 0;
    for (const bool keeps_brackets : {true, false}) {
      world.barrier(at(++line));
      await_text(config, "job.cpp:" + std::to_string(line));
      if (!keeps_brackets) std::filesystem::resize_file(config.trace, config.text().rfind("\n]}"));
      std::ofstream(config.trace, std::ios::app) << std::string(10'000, ' ');
    }
  });
  CHECK(config.events("name", "barrier").size() == 2);
}

TEST_CASE("a lock file is taken from a dead holder, and never from one that may be alive") {
  const Scratch scratch;
  const std::string path = scratch / "lock";
  const auto acquire = [&] { const detail::LockFile lock(path, 10ms); };
  std::string holder;
  {
    const detail::LockFile held(path, 10ms);
    CHECK_THROWS_WITH(acquire(), ("a process that is stopped or lost holds " + path).c_str());
    holder = contents_of(path);
  }
  const std::string no_process = "99999999";  // Above the largest id that Linux gives out.
  std::ofstream(path) << no_process << holder.substr(holder.find(' '));
  acquire();
  CHECK(files_beside(path).empty());

  std::ofstream(path) << no_process << " another-host 1\n";
  CHECK_THROWS(acquire());
  detail::LockFile::remove_abandoned(path, 10ms);
  CHECK(files_beside(path).empty());
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
