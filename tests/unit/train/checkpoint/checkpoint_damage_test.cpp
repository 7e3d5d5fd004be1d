// Tests that a damaged checkpoint is a CheckpointError that names the file. It changes each byte of
// each file, and fuzzes manifests whose checksum is right.

#include <nlohmann/json.hpp>

#include "checkpoint/format/files.hpp"
#include "fuzzing.hpp"
#include "train/checkpoint/stored.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("checkpoints");

using train::CheckpointError;

/// Saves steps 1 and 2 from two ranks, and returns the folder of step 2.
fs::path two_checkpoints(const fs::path& folder) {
  return simulate(2, [&](ProcessGroup& world) {
    save_numbered(world, folder, 1);
    return save_numbered(world, folder, 2);
  })[0];
}

/// Returns the manifest's text after its checksum.
std::string without_checksum(const std::string& manifest) {
  return manifest.substr(manifest.find(',') + 1);
}
/// Puts the right checksum in front of such a text.
std::string with_checksum(const std::string& rest) {
  return R"({"sha256":")" + train::sha256(rest) + "\"," + rest;
}

TEST_CASE("any changed byte is an error that names the file, and the older checkpoint loads") {
  const Scratch scratch;
  const fs::path latest = two_checkpoints(scratch / "run");
  REQUIRE(names_in(latest).size() == 3);
  simulate(1, [&](ProcessGroup& world) {
    for (const std::string& name : names_in(latest)) {
      const std::string file = latest / name;
      const std::string good = contents_of(file);
      std::vector bad{good + ' ', good.substr(0, good.size() - 1), std::string()};
      for (std::size_t at = 0; at < good.size(); ++at) bad.emplace_back(good)[at] ^= 1;
      for (const std::string& bytes : bad) {
        overwrite(file, bytes);
        CHECK_FAILS(CheckpointError, file + ": it is damaged",
                    load_numbered(world, scratch / "run"));
      }
      fs::remove(file);
      CHECK_FAILS(CheckpointError, file + ": cannot open it",
                  load_numbered(world, scratch / "run"));
      overwrite(file, good);
    }
    fs::remove_all(latest);
    CHECK(load_numbered(world, scratch / "run") == 1);
  });
}

TEST_CASE("damage that one member finds is an error on all" * doctest::test_suite("backends")) {
  const Scratch scratch;
  run(world_of(2), [&](ProcessGroup& world) {
    const fs::path folder = broadcast_object(world, scratch / "run", 0);
    const fs::path older = save_numbered(world, folder, 1);
    const fs::path file = save_numbered(world, folder, 2) / "rank-00001.safetensors";
    if (world.rank() == 1) fs::resize_file(file, 9);
    const Tensor own = Tensor::zeros({3}, DType::Int32, world.device());
    train::Checkpoints checkpoints(world, folder);
    CHECK_FAILS(CheckpointError, file.string(),
                checkpoints.load_latest(numbered_state(world, own)));
    CHECK(checkpoints.load(older, numbered_state(world, own)) == 1);
    CHECK(own.to_vector<int>() == std::vector{1, 1, 1});
  });
}

/// Replaces one random value in the manifest with one that is likely to break a reader.
std::string with_odd_value(const std::string& rest, unsigned seed) {
  static const auto kOdd = nlohmann::json::parse(
      R"([0, 1, 2, 3, 5, 7, -1, 0.5, 2147483648, 4611686018427387904, 9223372036854775807,
          18446744073709551615, null, true, "", "float64", "bool", [], [[]], {}, [0, 0], [1, 6]])");
  Random random(seed);
  nlohmann::json manifest = nlohmann::json::parse("{" + rest);
  nlohmann::json* node = &manifest;
  do {
    node = &*std::next(node->begin(), random.below(std::ssize(*node)));
  } while (node->is_structured() && random.below(8) > 0);
  *node = kOdd[random.below(std::ssize(kOdd))];
  return manifest.dump().substr(1);
}

TEST_CASE("a manifest that is wrong under a right checksum is read or refused") {
  const Scratch scratch;
  const fs::path file = two_checkpoints(scratch / "run") / "manifest.json";
  const std::string rest = without_checksum(contents_of(file));
  REQUIRE(with_checksum(rest) == contents_of(file));
  simulate(1, [&](ProcessGroup& world) {
    const train::State state = numbered_state(world, Tensor::zeros({6}, DType::Int32));
    int refused = 0;
    for (int round = 0; round < fuzz_rounds(); ++round) {
      overwrite(file,
                with_checksum(round % 2 == 0 ? damaged(rest, round) : with_odd_value(rest, round)));
      try {
        round % 4 < 2 ? train::Checkpoints(world, scratch / "run").load(file.parent_path(), state)
                      : train::export_checkpoint(file, scratch / "joined");
      } catch (const CheckpointError& error) {
        refused += std::string_view(error.what()).starts_with(file.parent_path().string()) ? 1 : 0;
      }
    }
    CHECK(refused > fuzz_rounds() * 3 / 4);
  });
}

TEST_CASE("a manifest of a later version, or past the limits, is refused by name") {
  const Scratch scratch;
  const fs::path file = two_checkpoints(scratch / "run") / "manifest.json";
  std::string rest = without_checksum(contents_of(file));
  simulate(1, [&](ProcessGroup& world) {
    const auto load = [&] { load_numbered(world, scratch / "run"); };
    overwrite(file, with_checksum(rest.replace(rest.find("\"version\":1"), 11, "\"version\":2")));
    CHECK_FAILS(CheckpointError, "it is of version 2", load());
    overwrite(file, with_checksum("\"format\":" + std::string(50'000, '[') +
                                  std::string(50'000, ']') + "}"));
    CHECK_FAILS(CheckpointError, "it is damaged", load());
    fs::resize_file(file, (std::int64_t{16} << 30) + 1);
    CHECK_FAILS(CheckpointError, "limit is 16 GiB", load());
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
