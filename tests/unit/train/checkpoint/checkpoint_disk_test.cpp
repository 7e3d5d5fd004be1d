// Tests that no checkpoint is lost to a kill, a power cut, a full disk or a member that dies during
// a save. DiskWatch intercepts the system calls.

#include <set>

#include "train/checkpoint/disk.hpp"
#include "train/checkpoint/stored.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("checkpoints");

enum class SaveKind { Blocking, AwaitedInBackground, LeftInBackground };

/// Makes doctest run the test case once for each kind of save, and returns the current kind.
SaveKind each_save_kind() {
  SaveKind kind = SaveKind::Blocking;
  SUBCASE("save") {}
  SUBCASE("start_save and wait") { kind = SaveKind::AwaitedInBackground; }
  SUBCASE("start_save alone") { kind = SaveKind::LeftInBackground; }
  return kind;
}

/// Resumes from the folder, and saves a step in place of its checkpoint.
void replace_checkpoint(const ProcessGroup& world, const fs::path& folder, int step,
                        SaveKind kind) {
  train::Checkpoints checkpoints(world, folder, {.keep = 1});
  checkpoints.load_latest({});
  const Tensor own = Tensor::full({3}, step);
  if (kind == SaveKind::Blocking) {
    checkpoints.save(step, numbered_state(world, own));
    return;
  }
  checkpoints.start_save(step, numbered_state(world, own));
  own.copy_from(Tensor::full({3}, -1));
  kind == SaveKind::AwaitedInBackground ? void(checkpoints.wait()) : world.barrier();
}

void save_on_two(const fs::path& folder, int step, SaveKind kind = SaveKind::Blocking) {
  simulate(2, [&](ProcessGroup& world) { replace_checkpoint(world, folder, step, kind); });
}

TEST_CASE("a kill at any instant leaves the last good checkpoint, and the next save clears up") {
  const SaveKind kind = each_save_kind();
  const Scratch scratch;
  const fs::path folder = scratch / "run";
  save_on_two(folder, 1);
  std::vector<fs::path> instants;
  {
    const DiskWatch watch(folder, [&](const std::string&, const fs::path&) {
      instants.emplace_back(scratch / std::to_string(instants.size()));
      fs::copy(folder, instants.back(), fs::copy_options::recursive);
      return 0;
    });
    save_on_two(folder, 2, kind);
  }
  simulate(1, [&](ProcessGroup& world) {
    std::vector<std::int64_t> steps;
    for (const fs::path& instant : instants) {
      steps.push_back(load_numbered(world, instant));
      const fs::path next = save_numbered(world, instant, 3, 1);
      CHECK(names_in(instant) == std::vector{next.filename().string()});
    }
    CHECK(std::ranges::is_sorted(steps));
    CHECK(std::pair(steps.front(), steps.back()) == std::pair<std::int64_t, std::int64_t>(1, 2));
  });
}

TEST_CASE("against a power cut, all is on the disk before each rename") {
  const SaveKind kind = each_save_kind();
  const Scratch scratch;
  const fs::path folder = scratch / "run";
  save_on_two(folder, 1);
  std::set<fs::path> unsafe;
  int renames = 0;
  const DiskWatch watch(folder, [&](const std::string& call, const fs::path& path) {
    if (path.filename() == "owner" || path.extension() == ".report" ||
        (call == "rename" && fs::is_directory(path) && !fs::exists(path / "manifest.json")))
      return 0;  // The lock and the reports need not outlast a power cut.
    if (call == "write") unsafe.insert({path, path.parent_path()});
    if (call == "fsync") unsafe.erase(path);
    if (call != "rename") return 0;
    CHECK(unsafe.empty());
    unsafe.insert(fs::canonical(folder));
    ++renames;
    return 0;
  });
  save_on_two(folder, 2, kind);
  CHECK(renames == 2);  // The new one gets its name, and the old one loses its own.
}

/// Returns whether a save of step 2 succeeds if the disk is full after `calls` system calls.
bool saves_within(const fs::path& folder, int calls, SaveKind kind) {
  const DiskWatch watch(
      folder, [&](const std::string&, const fs::path&) { return calls-- > 0 ? 0 : ENOSPC; });
  std::vector<std::string> errors;
  try {
    errors = simulate(2, [&](ProcessGroup& world) -> std::string {
      try {
        replace_checkpoint(world, folder, 2, kind);
        return "";
      } catch (const train::CheckpointError& error) {
        world.barrier();
        return error.what();
      }
    });
  } catch (const train::CheckpointError& error) {
    CHECK(kind == SaveKind::LeftInBackground);
    errors.assign(2, error.what());
  }
  CHECK(errors[0] == errors[1]);
  if (errors[0].empty()) return true;
  CHECK(errors[0].starts_with(folder.string()));
  CHECK(errors[0].substr(0, errors[0].find('\n')).ends_with("No space left on device"));
  return false;
}

TEST_CASE("a disk that fills at any instant is an error on all members, and nothing is lost") {
  const SaveKind kind = each_save_kind();
  int calls = 0;
  for (bool saved = false; !saved; ++calls) {
    const Scratch scratch;
    const fs::path folder = scratch / "run";
    save_on_two(folder, 1);
    saved = saves_within(folder, calls, kind);
    const auto step =
        simulate(1, [&](ProcessGroup& world) { return load_numbered(world, folder); })[0];
    CHECK(step >= (saved ? 2 : 1));
    if (step == 1) CHECK(names_in(folder).size() == 1);
  }
  CHECK(calls > 10);
}

TEST_CASE("a member that dies in a save leaves the last good checkpoint") {
  const SaveKind kind = each_save_kind();
  std::set<std::int64_t> steps;
  for (int call = 1; !steps.contains(2); ++call) {
    const Scratch scratch;
    save_on_two(scratch / "run", 1);
    Config config = Config::parse(
        R"({"world_size": 2, "sim": {"faults": [{"kind": "crash", "rank": 1, "at_call": )" +
        std::to_string(call) + "}]}}");
    CHECK_THROWS_AS(
        simulate(config,
                 [&](ProcessGroup& world) { replace_checkpoint(world, scratch / "run", 2, kind); }),
        PeerError);
    simulate(1, [&](ProcessGroup& world) { steps.insert(load_numbered(world, scratch / "run")); });
  }
  CHECK(steps == std::set<std::int64_t>{1, 2});
}

TEST_CASE("an export that fails leaves the earlier file as it was") {
  const Scratch scratch;
  save_on_two(scratch / "run", 1);
  fs::create_directory(scratch / "out");
  overwrite(scratch / "out/model", "earlier");
  const DiskWatch watch(scratch / "out", [](const std::string& call, const fs::path&) {
    return call == "fsync" ? ENOSPC : 0;
  });
  CHECK_FAILS(train::CheckpointError, "No space left",
              train::export_checkpoint(scratch / "run", scratch / "out/model"));
  CHECK(contents_of(scratch / "out/model") == "earlier");
  CHECK(names_in(scratch / "out").size() == 1);
}

TEST_CASE("an export that is cancelled leaves nothing, and clears up after a killed one") {
  const Scratch scratch;
  save_on_two(scratch / "run", 1);
  fs::create_directory(scratch / "out");
  overwrite(scratch / "out/model.partial-0123456789abcdef", "killed");
  overwrite(scratch / "out/model.partial-results", "the user's");
  CHECK_FAILS(train::CheckpointError, "the export was cancelled",
              train::export_checkpoint(scratch / "run", scratch / "out/model",
                                       {.cancelled = [] { return true; }}));
  CHECK(names_in(scratch / "out") == std::vector<std::string>{"model.partial-results"});

  const auto export_meanwhile = [&] {
    return train::export_checkpoint(scratch / "run", scratch / "out/model") != 1;
  };
  CHECK(train::export_checkpoint(scratch / "run", scratch / "out/model",
                                 {.cancelled = export_meanwhile}) == 1);
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
