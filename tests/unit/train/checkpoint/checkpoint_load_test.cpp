// Tests what a load refuses, that a failed load changes nothing, shards made by hand, and that each
// member is told only of the pieces that it needs.

#include <cmath>
#include <numeric>
#include <sstream>

#include "checkpoint/load/load_plan.hpp"
#include "train/checkpoint/stored.hpp"
#include "train/matrices.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("checkpoints");

using train::CheckpointError;
using train::Checkpoints;
using train::Part;
using train::State;

TEST_CASE("a value that would overflow is an error that names the tensor") {
  struct Conversion {
    DType from;
    double value;
    DType to;
  };
  const Scratch scratch;
  simulate(1, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    for (const auto& conversion : {Conversion{DType::Float32, 70000, DType::Float16},
                                   {DType::BFloat16, -70000, DType::Float16},
                                   {DType::Float32, 65520, DType::Float16},
                                   {DType::Float32, 3.4e38, DType::BFloat16},
                                   {DType::Float64, 1e39, DType::Float32}}) {
      const Tensor saved = tensor<double>({INFINITY, 1, conversion.value}).to(conversion.from);
      checkpoints.save(1, State().add("w", saved));
      const Tensor loaded = Tensor::zeros({3}, conversion.to);
      CHECK_FAILS(CheckpointError, "tensor \"w\" holds",
                  checkpoints.load_latest(State().add("w", loaded)));
      CHECK(same_bits(loaded, Tensor::zeros({3}, conversion.to)));
    }

    const Tensor fitting = tensor<float>({-INFINITY, NAN, 65519, 1e-10F, 0.1F});
    checkpoints.save(2, State().add("w", fitting));
    const Tensor rounded = Tensor::zeros({5}, DType::Float16);
    checkpoints.load_latest(State().add("w", rounded));
    CHECK(same_bits(rounded, fitting.to(DType::Float16)));
  });
}

TEST_CASE("8-bit floats are stored under safetensors' codes, and load into wider floats") {
  const Scratch scratch;
  simulate(1, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    const Tensor values = tensor({-448.0F, 0.5F});
    const fs::path saved = checkpoints.save(
        1, State().add("a", values.to(DType::Float8E4M3)).add("b", values.to(DType::Float8E5M2)));
    std::ostringstream bytes;
    for (const fs::path& file : fs::directory_iterator(saved)) {
      if (file.extension() == ".safetensors") bytes << std::ifstream(file).rdbuf();
    }
    CHECK(bytes.str().find("\"F8_E4M3\"") != std::string::npos);
    CHECK(bytes.str().find("\"F8_E5M2\"") != std::string::npos);

    const Tensor wide = Tensor::zeros({2});
    checkpoints.load_latest(State().add("a", wide));
    CHECK(same_bits(wide, values));
    CHECK_FAILS(CheckpointError, "is float8_e5m2[2], and this program's is float8_e4m3fn[2]",
                checkpoints.load_latest(State().add("b", wide.to(DType::Float8E4M3))));
  });
}

TEST_CASE("a master weight that would overflow the model's float16 is an error") {
  const Scratch scratch;
  simulate(2, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    std::int64_t steps = 0;
    checkpoints.save(1, State().add("w", tensor({1.0F, 70000.0F})).add("replicas/steps", steps));
    const auto load_as = [&](DType dtype) {
      const train::ShardedDataParallel shards(world, {{"unit", {{"w", {2}, dtype}}}}, nullptr);
      return checkpoints.load_latest(shards.state());
    };
    CHECK_FAILS(CheckpointError, "\"w\" holds 70000, which overflows this program's float16",
                load_as(DType::Float16));
    CHECK(load_as(DType::BFloat16) == 1);
  });
}

TEST_CASE("a checkpoint holds only the master, and a load writes its working value") {
  const Scratch scratch;
  const auto state_of = [](const Tensor& master, const Tensor& working) {
    return State().add(train::Parameters{{.name = "w", .value = master, .working_value = working}});
  };
  simulate(1, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    const Tensor saved = tensor({0.1F, 70000.0F});
    const State state = state_of(saved, Tensor::zeros({2}, DType::BFloat16));
    CHECK(state.bytes() == saved.bytes());
    checkpoints.save(1, state);

    const Tensor master = Tensor::zeros({2});
    CHECK_FAILS(CheckpointError, "holds 70000, which overflows this program's float16",
                checkpoints.load_latest(state_of(master, Tensor::zeros({2}, DType::Float16))));
    CHECK(same_bits(master, Tensor::zeros({2})));
    const Tensor working = Tensor::zeros({2}, DType::BFloat16);
    checkpoints.load_latest(state_of(master, working));
    CHECK(same_bits(master, saved));
    CHECK(same_bits(working, saved.to(DType::BFloat16)));
    CHECK_FAILS(UsageError, "floats of one shape", state_of(master, working.slice(0, 1)));
  });
}

TEST_CASE("experts with names of their own resume on another number of ranks, some without any") {
  const Scratch scratch;
  const auto own_experts = [](const ProcessGroup& world, bool filled) {
    train::Parameters experts;
    for (int expert = world.rank(); expert < 3; expert += world.size()) {
      const Tensor value = filled ? noise({2, 3}, expert) : Tensor::zeros({2, 3}, DType::Float64);
      experts.push_back({"expert" + std::to_string(expert), value});
    }
    return experts;
  };
  simulate(4, [&](ProcessGroup& world) {
    Checkpoints(world, scratch / "run").start_save(1, State().add(own_experts(world, true)));
  });
  for (const int size : {1, 2, 5}) {
    simulate(size, [&](ProcessGroup& world) {
      const train::Parameters experts = own_experts(world, false);
      CHECK(Checkpoints(world, scratch / "run").load_latest(State().add(experts)) == 1);
      CHECK(std::ranges::equal(experts, own_experts(world, true), same_bits,
                               &train::Parameter::value, &train::Parameter::value));
    });
  }
}

TEST_CASE("a load that fails on one member changes nothing on any") {
  const Scratch scratch;
  simulate(2, [&](ProcessGroup& world) {
    const std::string rank = std::to_string(world.rank());
    const Tensor large = Tensor::full({1'100'000}, 1.0F);
    const Tensor last = Tensor::full({1}, 70000.0F);
    std::int64_t number = 1;
    const State common = State().add("a" + rank, large).add("b", number).add_rank_random(world);
    train::Sampler sampler({.samples = 100, .batch_size = 2});
    Checkpoints checkpoints(world, scratch / "run");
    const fs::path saved = checkpoints.save(1, sampler.state().add(common).add("z" + rank, last));

    large.values<float>().front() = 2;
    number = 2;
    sampler.advance();
    rank_random(world)();
    const auto batch = sampler.current();
    const std::uint64_t position = rank_random(world).position();
    const auto refuses = [&](const State& on_rank_1, const std::string& reason) {
      const State state = (world.rank() == 1 ? State(on_rank_1) : sampler.state()).add(common);
      CHECK_FAILS(CheckpointError, reason, checkpoints.load_latest(state));
      CHECK(large.values<float>().front() == 2);
      CHECK(number == 2);
      CHECK(sampler.current() == batch);
      CHECK(rank_random(world).position() == position);
    };
    train::Sampler longer({.samples = 101, .batch_size = 2});
    refuses(longer.state(), "its sampler had 100 samples");
    refuses(State().add("z1", Tensor::zeros({1}, DType::Float16)), "overflows");

    if (world.rank() == 1) {
      std::string bytes = contents_of(saved / "rank-00001.safetensors");
      bytes[bytes.size() - 1000] ^= 1;
      overwrite(saved / "rank-00001.safetensors", bytes);
    }
    refuses({}, "\"a1\" does not match its checksum");
  });
}

/// Returns this member's rows of the matrix [5, 2] of 0, 1, 2 and so on, padded with `padding`.
Tensor padded_rows(const ProcessGroup& world, int rows, int padding) {
  std::vector<int> values(2 * rows);
  for (int i = 0, value = 2 * rows * world.rank(); i < 2 * rows; ++i, ++value)
    values[i] = value < 10 ? value : padding;
  return Tensor::from(values).reshape({rows, 2});
}

TEST_CASE("shards made by hand may leave out the block, and may end in padding") {
  const Scratch scratch;
  simulate(4, [&](ProcessGroup& world) {
    const Tensor rows = padded_rows(world, 2, 99);
    const Part flat{.whole = {5, 2}, .first = 4 * world.rank()};
    const Part by_rows{.whole = {5, 2}, .corner = {2 * world.rank(), 0}};
    Checkpoints(world, scratch / "run")
        .save(1, State().add("a", rows.reshape({4}), flat).add("b", rows, by_rows));
  });
  for (const int size : {1, 2, 7}) {
    simulate(size, [&](ProcessGroup& world) {
      const int rows = (5 + size - 1) / size;
      const Tensor a = Tensor::full({rows, 2}, -1);
      const Tensor b = a.clone();
      const Part by_rows{.whole = {5, 2}, .corner = {rows * world.rank(), 0}};
      const Part flat{.whole = {5, 2}, .first = 2 * rows * world.rank()};
      Checkpoints(world, scratch / "run")
          .load_latest(State().add("a", a, by_rows).add("b", b, flat));
      CHECK(same_bits(a, padded_rows(world, rows, -1)));
      CHECK(same_bits(b, a));
    });
  }
}

TEST_CASE("a padded block made by hand may be sharded further, with an optimizer's state") {
  const Scratch scratch;
  simulate(4, [&](ProcessGroup& world) {
    const int block = world.rank() / 2;
    const Part part{.whole = {39, 1}, .corner = {32 * block, 0}};
    const train::ShardedDataParallel shards(
        world.split(block, world.rank()).value(),
        {{"unit", {{.name = "w", .shape = {32, 1}, .part = part}}}},
        [&](std::size_t, const train::Parameters& unit) {
          std::iota(unit[0].value.values<float>().begin(), unit[0].value.values<float>().end(),
                    32.0F * static_cast<float>(block));
        });
    Checkpoints(world, scratch / "run")
        .save(1, shards.state().add(train::AdamW(shards.parameters(), {}).state()));
  });
  simulate(1, [&](ProcessGroup& world) {
    const Tensor whole = Tensor::zeros({39, 1});
    Checkpoints(world, scratch / "run").load_latest(State().add("w", whole));
    std::vector<float> expected(39);
    std::iota(expected.begin(), expected.end(), 0.0F);
    CHECK(whole.to_vector<float>() == expected);
  });
}

TEST_CASE("a part that is wrong is not taken for padding") {
  const auto add = [](const Shape& shape, const Part& part) {
    State().add("w", Tensor::zeros(shape), part);
  };
  CHECK_FAILS(UsageError, "do not lie in its block", add({2}, {.first = 2}));
  CHECK_FAILS(UsageError, "do not lie in its block", add({2}, {.whole = {2}, .first = 2}));
  CHECK_FAILS(UsageError, "do not lie in its block", add({2}, {.whole = {4}, .first = -2}));
  CHECK_FAILS(UsageError, "do not lie in its block", add({2, 4}, {.whole = {2, 3}}));
  CHECK_FAILS(UsageError, "does not lie in the whole",
              add({2, 2}, {.whole = {2, 3}, .corner = {0, 2}}));
}

TEST_CASE("a shard past the end is padding only where equal shards would leave it") {
  const auto add = [](const Shape& shape, const Part& part) {
    State().add("w", Tensor::zeros(shape), part);
  };
  for (const int first : {5, 6, 100}) {
    CHECK_FAILS(UsageError, "do not lie in its block", add({2}, {.whole = {4}, .first = first}));
    CHECK_FAILS(UsageError, "does not lie in the whole",
                add({2, 3}, {.whole = {4, 3}, .corner = {first, 0}}));
  }
  CHECK_FAILS(UsageError, "do not lie in its block", add({501}, {.whole = {1001}, .first = 1002}));
  for (int size = 1; size <= 20; ++size) {
    for (int shards = 2; shards <= 9; ++shards) {
      const int rows = (size + shards - 1) / shards;
      const int last = rows * (shards - 1);
      CHECK_NOTHROW(add({rows, 3}, {.whole = {size, 3}, .corner = {last, 0}}));
      CHECK_NOTHROW(add({rows * 3}, {.whole = {size, 3}, .first = last * 3}));
    }
  }
  CHECK_NOTHROW(add({16}, {.whole = {20}, .first = 48}));
  CHECK_NOTHROW(add({0}, {.whole = {4}, .first = 100}));
}

TEST_CASE("a load refuses padding if the members leave a part of the tensor out") {
  const Scratch scratch;
  simulate(4, [&](ProcessGroup& world) {
    Checkpoints checkpoints(world, scratch / "run");
    checkpoints.save(1, State().add("w", tensor({1, 2, 3, 4})));
    const Tensor shard = tensor({0, 0});
    const int half = world.rank() % 2;
    for (const Part& wrong :
         {Part{.whole = {4}, .first = 4}, Part{.whole = {4}, .first = 4 * half},
          Part{.whole = {4}, .first = 3 * half}, Part{.whole = {4}, .corner = {2 + 2 * half}}}) {
      const State state = State().add("w", shard, wrong);
      CHECK_FAILS(UsageError, "has elements past its end", checkpoints.load_latest(state));
      CHECK(shard.to_vector<int>() == std::vector{0, 0});
    }

    checkpoints.load_latest(State().add("w", shard, Part{.whole = {4}, .first = 2}));
    CHECK(shard.to_vector<int>() == std::vector{3, 4});
    const int third = world.rank() % 3;
    checkpoints.load_latest(State().add("w", shard, Part{.whole = {4}, .first = 2 * third}));
    CHECK(shard.to_vector<int>() == (third == 0 ? std::vector{1, 2} : std::vector{3, 4}));
  });
}

TEST_CASE("a save or a load of a tensor that is in flight is a race") {
  for (const bool saves : {true, false}) {
    const Scratch scratch;
    const Caught error = caught<RaceError>([&] {
      simulate(2, [&](ProcessGroup& world) {
        const Tensor weights = tensor({1.0F});
        const State state = State().add("w", weights);
        Checkpoints checkpoints(world, scratch / "run");
        checkpoints.save(1, state);
        CommHandle handle = world.iallreduce(weights, ReduceOp::Sum, at(5));
        saves ? void(checkpoints.save(2, state, at(6)))
              : void(checkpoints.load_latest(state, at(6)));
      });
    });
    CHECK_SAYS(error, "job.cpp:5");
    CHECK_SAYS(error, "job.cpp:6");
  }
}

/// Returns the manifest of a tensor [2, 8 * shards], in flat shards or in blocks of columns.
train::Manifest manifest_of_shards(int shards, bool columns) {
  train::Manifest manifest;
  train::StoredTensor& stored = manifest.tensors["w"] = {DType::Float32, {2, 8 * shards}};
  for (int member = 0; member < shards; ++member) {
    const Part part = columns ? Part{stored.shape, {0, 8 * member}, {2, 8}}
                              : Part{stored.shape, {0, 0}, stored.shape, 16 * member};
    stored.pieces.push_back({{part, 16}, member, 8, {std::string(64, '0')}});
    manifest.files[member] = {72, 8, std::string(64, '0')};
  }
  return manifest;
}

TEST_CASE("a member is told of the pieces that it needs, and of no others") {
  constexpr int kShards = 200;
  for (const bool columns : {false, true}) {
    const train::Manifest other = manifest_of_shards(kShards, !columns);
    std::vector<std::string> wanted;
    for (const train::StoredPiece& stored : other.tensors.at("w").pieces)
      wanted.push_back(
          train::pack_wanted(State().add("w", Tensor::zeros({16}), stored.piece.part)));
    const std::vector plans = train::plan_loads(manifest_of_shards(kShards, columns), wanted);
    for (int member = 1; member < kShards; ++member) {
      const train::Manifest plan = train::unpack_manifest(plans[member]);
      const int first = columns ? 2 * member % kShards : member / 2;
      REQUIRE(plan.files.size() == 2);
      REQUIRE(plan.files.contains(first));
      REQUIRE(plan.files.contains(first + (columns ? 1 : kShards / 2)));
    }
  }
}

TEST_CASE("a manifest of 16,384 shards is written and read") {
  const Scratch scratch;
  train::write_manifest(manifest_of_shards(16'384, false), scratch / "");
  CHECK(train::pack_manifest(train::read_manifest(scratch / "")) ==
        train::pack_manifest(manifest_of_shards(16'384, false)));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
