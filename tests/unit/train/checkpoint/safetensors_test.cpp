// Tests load_safetensors() and safetensors_names(): every layout, the bytes that a rank reads, the
// folders that Hugging Face writes, and files that are damaged or of another kind.

#include <fmt/format.h>

#include <numeric>

#include "fuzzing.hpp"
#include "train/checkpoint/stored.hpp"
#include "train/matrices.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("checkpoints");

using train::CheckpointError;
using train::load_safetensors;
using train::Parameters;
using train::Part;
using train::State;

std::string with_length(const std::string& header) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

struct FileTensor {
  std::string name;
  std::string code;
  Tensor values;
};

/// Returns the bytes of a safetensors file. It shares no code with the library's writer, and
/// aligns nothing.
std::string safetensors_of(const std::vector<FileTensor>& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, code, values] : tensors) {
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":{},"data_offsets":[{})", name, code,
                          to_string(values.shape()), data.size());
    data.append(static_cast<const char*>(values.data()), values.bytes());
    header += "," + std::to_string(data.size()) + "]}";
  }
  return with_length(header + "}") + data;
}

Tensor counting(const Shape& shape) {
  Tensor values = Tensor::zeros(shape);
  std::iota(values.values<float>().begin(), values.values<float>().end(), 1.0F);
  return values;
}

State weight_named(const std::string& name, const Tensor& value, std::optional<Part> part = {}) {
  return State().add(Parameters{{name, value, {}, std::move(part)}});
}

TEST_CASE("a model loads into blocks, shards and stages" * doctest::test_suite("backends")) {
  const Scratch scratch;
  const Tensor fused = counting({4, 12});
  const Tensor table = counting({5, 2});
  overwrite(scratch / "model", safetensors_of({{"extra", "U16", Tensor::zeros({3}, DType::Int16)},
                                               {"fused", "F32", fused},
                                               {"stage0", "F16", table.to(DType::Float16)},
                                               {"stage1", "BF16", table.to(DType::BFloat16)},
                                               {"table", "F64", table.to(DType::Float64)}}));
  run(world_of(4), [&](ProcessGroup& world) {
    const Device device = world.device();
    const int half = world.rank() / 2;
    const Part heads{.whole = {4, 3, 4}, .corner = {0, 0, 2 * half}, .stored_shape = {4, 12}};
    const std::string stage = "stage" + std::to_string(half);
    train::ShardedDataParallel shards(
        world.split(half, world.rank()).value(),
        {{"unit", {{.name = "fused", .shape = {4, 3, 2}, .part = heads}, {stage, {5, 2}}}}},
        nullptr, {.device = device});
    const Tensor rows = Tensor::full({2, 2}, -1.0F).to(device);
    const Tensor working = Tensor::full({2, 2}, -1.0F).to(DType::BFloat16).to(device);
    const Part by_rows{.whole = {5, 2}, .corner = {2 * world.rank(), 0}};
    State state = shards.state();
    state.add(
        Parameters{{.name = "table", .value = rows, .part = by_rows, .working_value = working}});
    load_safetensors(world, scratch / "model", state.add_rank_random(world));

    shards.forward(0, [&](const Parameters& unit) {
      const Part block{heads.whole, heads.corner, {4, 3, 2}};
      CHECK(same_bits(on_cpu(unit[0].value), part_of(fused.reshape({4, 3, 4}), block, {4, 3, 2})));
      CHECK(same_bits(on_cpu(unit[1].value), table));
    });
    std::vector<float> expected = table.to_vector<float>();
    expected.resize(16, -1);
    const Tensor own = Tensor::from(expected).slice(4 * world.rank(), 4 * world.rank() + 4);
    CHECK(rows.to_vector<float>() == own.to_vector<float>());
    CHECK(on_cpu(working).to(DType::Float32).to_vector<float>() == own.to_vector<float>());
    CHECK(rank_random(world).position() == 0);
  });
}

/// Returns the bytes that system calls of this thread have read.
std::int64_t bytes_read_by_thread() {
  std::ifstream counts("/proc/thread-self/io");
  std::string key;
  std::int64_t bytes = -1;
  counts >> key >> bytes;
  return bytes;
}

TEST_CASE("each rank reads only its part of a model, also when it converts that in slices") {
  constexpr std::int64_t kColumns = 700'000;
  const Scratch scratch;
  const Tensor whole = counting({4, 3 * kColumns});
  overwrite(scratch / "model", safetensors_of({{"w", "F32", whole}}));
  const Tensor wide = Tensor::zeros(whole.shape(), DType::Float64);
  simulate(3, [&](ProcessGroup& world) {
    const std::int64_t first = kColumns * world.rank();
    const Tensor block = Tensor::zeros({4, kColumns});
    const State state = weight_named("w", block, Part{whole.shape(), {0, first}});
    const std::int64_t before = bytes_read_by_thread();
    load_safetensors(world, scratch / "model", state);
    if (before >= 0) CHECK((bytes_read_by_thread() - before) / 1000 == block.bytes() / 1000);
    for (int row = 0; row < 4; ++row)
      CHECK(same_bits(block.unbind()[row], whole.unbind()[row].slice(first, first + kColumns)));
    load_safetensors(world, scratch / "model",
                     world.rank() == 1 ? weight_named("w", wide) : State());
  });
  CHECK(same_bits(wide.to(DType::Float32), whole));
}

constexpr std::string_view kShardIndex =
    R"({"metadata": {"total_size": 12}, "weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})";

/// Writes a sharded model as Hugging Face's cache holds it, and returns its folder.
fs::path cached_model(const Scratch& scratch) {
  fs::path folder = scratch / "snapshots/main";
  fs::create_directories(folder);
  fs::create_directory(scratch / "blobs");
  const auto add = [&](const std::string& name, const std::string& blob, const std::string& bytes) {
    overwrite(scratch / ("blobs/" + blob), bytes);
    fs::create_symlink("../../blobs/" + blob, folder / name);
  };
  add("model.safetensors.index.json", "0", std::string(kShardIndex));
  add("one.safetensors", "1", safetensors_of({{"a", "F32", tensor({1.0F, 2.0F})}}));
  add("two.safetensors", "2", safetensors_of({{"b", "I32", tensor({3})}}));
  return folder;
}

TEST_CASE("a model is named by its folder, its index or its file") {
  const Scratch scratch;
  const fs::path folder = cached_model(scratch);
  const auto loaded = [](const fs::path& path) {
    CHECK(train::safetensors_names(path) == std::vector<std::string>{"a", "b"});
    return simulate(2, [&](ProcessGroup& world) {
      const Tensor a = Tensor::zeros({1});
      const Tensor b = tensor({0});
      const Part part{.whole = {2}, .first = world.rank()};
      load_safetensors(world, path, weight_named("a", a, part).add("b", b));
      return a.values<float>()[0] + static_cast<float>(10 * b.values<int>()[0]);
    });
  };
  CHECK(loaded(folder) == std::vector{31.0F, 32.0F});
  CHECK(loaded(folder / "model.safetensors.index.json") == std::vector{31.0F, 32.0F});
  overwrite(folder / "model.safetensors",
            safetensors_of({{"b", "I32", tensor({6})}, {"a", "F32", tensor({4.0F, 5.0F})}}));
  CHECK(loaded(folder) == std::vector{64.0F, 65.0F});
  CHECK(loaded(folder / "model.safetensors") == std::vector{64.0F, 65.0F});
}

TEST_CASE("a model that does not fit one member changes nothing on any, and the error says why") {
  const Scratch scratch;
  const fs::path file = scratch / "model";
  overwrite(file, safetensors_of({{"a", "F32", tensor({1.0F})},
                                  {"large", "F32", tensor({70000.0F})},
                                  {"packed", "F4", Tensor::zeros({2}, DType::UInt8)},
                                  {"transformer.h.0.mlp.weight", "F32", counting({2, 3})}}));
  CHECK(train::safetensors_names(file).size() == 4);
  simulate(2, [&](ProcessGroup& world) {
    const Tensor a = tensor({7.0F});
    const auto refuses = [&](const State& on_rank_1, const std::string& reason) {
      const State state = weight_named("a", a).add(world.rank() == 1 ? on_rank_1 : State());
      CHECK_FAILS(CheckpointError, reason, load_safetensors(world, file, state));
      CHECK(a.values<float>()[0] == 7);
    };
    const Tensor matrix = Tensor::zeros({3, 2});
    const Tensor half = Tensor::zeros({1}, DType::Float16);
    refuses(weight_named("h.0.mlp.weight", matrix), R"(State().add(state, "transformer."))");
    refuses(weight_named("model.large", matrix), R"("large", without the prefix "model.")");
    refuses(weight_named("transformer.h.0.ffn.weight", matrix),
            R"(did you mean "transformer.h.0.mlp.weight"?)");
    refuses(weight_named("unlike", matrix), "safetensors_names() lists");
    refuses(weight_named("transformer.h.0.mlp.weight", matrix),
            "is float32[2, 3], and this program's is float32[3, 2], which is its transpose");
    refuses(weight_named("packed", matrix), R"(the dtype "F4", which Rankwise lacks)");
    refuses(weight_named("large", tensor({0})), "this program's is int32[1]");
    refuses(weight_named("large", half), "70000, which overflows this program's float16");
    refuses(
        State().add(Parameters{{.name = "large", .value = tensor({0.0F}), .working_value = half}}),
        "70000, which overflows this program's float16");
    CHECK_FAILS(CheckpointError, "holds no tensor \"h.0.mlp.weight\"",
                load_safetensors(world, file, State().add("h.0.mlp.weight", matrix)));
  });
}

TEST_CASE("members that name different models are told so") {
  const Scratch scratch;
  const fs::path folder = cached_model(scratch);
  simulate(2, [&](ProcessGroup& world) {
    const fs::path file = folder / (world.rank() == 0 ? "one.safetensors" : "two.safetensors");
    CHECK_FAILS(CheckpointError, "all members must name the same model",
                load_safetensors(world, file, weight_named("a", Tensor::zeros({2}))));
  });
}

TEST_CASE("a file that is damaged or of another kind is named as such") {
  const Scratch scratch;
  const std::string file = scratch / "model.safetensors";
  const auto refused = [&](const std::string& bytes, const std::string& reason) {
    overwrite(file, bytes);
    const Caught error = caught<CheckpointError>([&] { train::safetensors_names(file); });
    CHECK_SAYS(error, file + ": it is ");
    CHECK_SAYS(error, reason);
  };
  const std::string good = safetensors_of({{"w", "F32", tensor({1.0F, 2.0F})}});
  refused("", "empty");
  for (std::size_t size = 1; size < good.size(); ++size)
    refused(good.substr(0, size), size < 9 ? "no safetensors file" : "cut off");
  refused(good + "\n", "it has 9 bytes of data, and its header lists 8");
  refused("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer");
  refused(std::string("PK\x03\x04\0\0\x08\x08\0\0\0\0", 12), "torch.save()");
  refused("\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20", "torch.save()");
  refused("<!doctype html>", "web page");
  const auto with_entry = [](const std::string& entry) {
    return with_length(R"({"w":{"dtype":"F32",)" + entry + "}}") + "12345678";
  };
  refused(with_entry(R"("shape":[3],"data_offsets":[0,8])"), "float32[3] needs 12");
  refused(with_entry(R"("shape":[1],"data_offsets":[4,8])"), "leave a gap");
  refused(with_entry(R"("shape":[-2],"data_offsets":[0,8])"), "no count");
  refused(with_entry(R"("shape":[4611686018427387904,4],"data_offsets":[0,8])"), "2^63");
  refused(with_entry(R"("shape":[2])"), "tensor \"w\"");
}

TEST_CASE("a folder without a whole model is refused, with the cause") {
  const Scratch scratch;
  const fs::path folder = cached_model(scratch);
  const fs::path index = folder / "model.safetensors.index.json";
  const auto refused = [&](const std::string& reason) {
    CHECK_FAILS(CheckpointError, reason, train::safetensors_names(folder));
  };
  CHECK_FAILS(CheckpointError, "snapshots/", train::safetensors_names(scratch / ""));
  CHECK_FAILS(CheckpointError, "No such file", train::safetensors_names(scratch / "none"));
  fs::remove(scratch / "blobs/2");
  refused("two.safetensors: it is a link to a file that is missing");
  fs::remove(folder / "two.safetensors");
  refused("its shard \"two.safetensors\" is missing");
  for (const std::string& outside : {std::string("../../blobs/1"), scratch / "blobs/1"}) {
    overwrite(index, R"({"weight_map": {"a": ")" + outside + "\"}}");
    refused("lies outside its folder");
  }
  overwrite(index, R"({"weight_map": {"b": "one.safetensors"}})");
  refused("it lacks \"b\", which the index puts there");
  overwrite(index, R"({"model_type": "gpt2"})");
  refused("no \"weight_map\"");
  overwrite(index, std::string(kShardIndex.substr(0, 50)));
  refused("index.json: it is damaged");
  fs::remove(index);
  refused("name the file itself, such as \"one.safetensors\"");
  fs::rename(folder / "one.safetensors", folder / "pytorch_model.bin");
  refused("pytorch_model.bin is PyTorch's pickle");
}

TEST_CASE("a header with random damage is read or refused") {
  const Scratch scratch;
  const std::string good =
      safetensors_of({{"a", "F32", counting({2, 3})}, {"b", "I32", tensor({1, 2})}});
  const std::size_t data = good.size() - 32;
  simulate(1, [&](ProcessGroup& world) {
    const State state = weight_named("a", Tensor::zeros({2, 3})).add("b", tensor({0, 0}));
    const int rounds = fuzz_rounds() / 3;
    int refused = 0;
    for (int round = 0; round < rounds; ++round) {
      overwrite(scratch / "model",
                with_length(spoiled(good.substr(8, data - 8), round)) + good.substr(data));
      try {
        load_safetensors(world, scratch / "model", state);
      } catch (const CheckpointError& error) {
        refused += std::string_view(error.what()).starts_with(scratch / "model") ? 1 : 0;
      }
    }
    CHECK(refused > rounds * 2 / 3);
  });
}

TEST_CASE("a stored shape is the export's shape, and either shape loads into the other") {
  const Scratch scratch;
  const Tensor whole = counting({4, 12});
  // A fused weight is split by heads, and a plain one by columns.
  const auto own_block = [&](const ProcessGroup& world, bool fused) {
    const Tensor source = fused ? whole.reshape({4, 3, 4}) : whole;
    Part part = train::TensorParallel(world).part(source.shape(), fused ? 2 : 1);
    const Tensor block = part_of(source, part, part.block);
    if (fused) part.stored_shape = {4, 12};
    return std::pair(block, part);
  };
  for (const bool fused : {true, false}) {
    const fs::path folder = scratch / (fused ? "fused" : "plain");
    simulate(2, [&](ProcessGroup& world) {
      const auto [block, part] = own_block(world, fused);
      train::Checkpoints(world, folder).save(1, weight_named("w", block, part));
    });
    train::export_checkpoint(folder, folder / "joined");
    CHECK_SAYS(Caught{contents_of(folder / "joined")}, R"("shape":[4,12])");
    CHECK_SAYS(Caught{contents_of(folder / "joined")}, R"("format":"pt")");
    simulate(4, [&](ProcessGroup& world) {
      const auto [expected, part] = own_block(world, !fused);
      const Tensor resumed = Tensor::zeros(expected.shape());
      const Tensor imported = Tensor::zeros(expected.shape());
      train::Checkpoints(world, folder).load_latest(weight_named("w", resumed, part));
      load_safetensors(world, folder / "joined", weight_named("w", imported, part));
      CHECK(same_bits(resumed, expected));
      CHECK(same_bits(imported, expected));
    });
  }
}

TEST_CASE("a stored shape must fit the whole, be the same on all ranks, and outlast padding") {
  CHECK_FAILS(UsageError, "its stored shape [5] has another number of elements",
              weight_named("w", Tensor::zeros({4}), Part{.whole = {4}, .stored_shape = {5}}));
  const Scratch scratch;
  simulate(2, [&](ProcessGroup& world) {
    train::Checkpoints checkpoints(world, scratch / "run");
    Part part{.whole = {3, 2}, .corner = {2 * world.rank(), 0}, .stored_shape = {6}};
    checkpoints.save(1, weight_named("w", counting({2, 2}), part));
    const Tensor flat = Tensor::zeros({6});
    checkpoints.load_latest(weight_named("w", flat));
    CHECK(flat.to_vector<float>() == std::vector<float>{1, 2, 3, 4, 1, 2});
    if (world.rank() == 1) part.stored_shape = {};
    CHECK_FAILS(MismatchError, "its stored shape is [6] on rank 0, but [3, 2] on rank 1",
                checkpoints.save(2, weight_named("w", counting({2, 2}), part)));
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
