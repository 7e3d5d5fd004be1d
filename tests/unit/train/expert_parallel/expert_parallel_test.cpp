// Tests how ExpertParallel moves rows, against a serial computation, and its errors, buffers and
// predictions. mixture_test.cpp trains a model with it.

#include <fmt/format.h>

#include <random>
#include <rankwise/train.hpp>
#include <set>

#include "rankwise/detail/group/gpu_calls.hpp"
#include "testing.hpp"
#include "train/matrices.hpp"

namespace rankwise::test {
namespace {

using train::ExpertParallel;
using train::Routing;

/// All members' choices, and the rows that they make.
struct RandomChoices {
  /// A row comes from this choice of this member's token.
  struct Source {
    int member;
    std::int64_t token;
    std::int64_t choice;
  };

  /// Some members get no tokens, some choices are -1, and a token may name one expert twice.
  RandomChoices(int members, int experts, std::int64_t k, int most_tokens, unsigned seed)
      : of_expert(experts) {
    std::mt19937 random(seed);
    const int skipped = static_cast<int>(random() % (experts + 1));
    for (int member = 0; member < members; ++member) {
      const auto tokens = static_cast<std::int64_t>(random() % (most_tokens + 1));
      const Tensor& own =
          of_member.emplace_back(Tensor::zeros({random() % 4 == 0 ? 0 : tokens, k}, DType::Int64));
      for (std::int64_t i = 0; i < own.numel(); ++i) {
        const int expert = static_cast<int>(random() % (experts + 1)) - 1;
        own.values<std::int64_t>()[i] = expert == skipped ? -1 : expert;
        if (expert >= 0 && expert != skipped) of_expert[expert].push_back({member, i / k, i % k});
      }
    }
  }

  std::vector<Tensor> of_member;
  std::vector<std::vector<Source>> of_expert;
};

Tensor entry_of(const Tensor& tensor, std::int64_t index) {
  return tensor.slice(index, index + 1).reshape(tensor.shape().row());
}

/// Checks the four calls on one routing. Any member can make any other's tensors from a seed.
class RoutingCheck {
 public:
  RoutingCheck(const ProcessGroup& group, ExpertParallel& experts, const RandomChoices& choices,
               const Routing& routing, DType dtype, const Shape& row)
      : experts_(experts),
        choices_(choices),
        routing_(routing),
        dtype_(dtype),
        row_(row),
        member_(group.rank()),
        device_(group.device()) {}

  void dispatch(bool per_choice) const {
    std::vector<Tensor> inputs;
    inputs.reserve(choices_.of_member.size());
    for (int m = 0; m < std::ssize(choices_.of_member); ++m)
      inputs.push_back(sample(dtype_, shape_of(m, per_choice), m));
    const Tensor in = inputs[member_].to(device_);
    const Tensor rows = sample(dtype_, row_.stacked(routing_.rows()), 99).to(device_);
    per_choice ? experts_.dispatch_choices(routing_, in, rows)
               : experts_.dispatch(routing_, in, rows);

    std::vector<Tensor> all{Tensor::zeros(row_.stacked(0), dtype_)};
    for (int e = 0; e < experts_.local_experts(); ++e) {
      const auto& sources = choices_.of_expert[experts_.first_expert() + e];
      const Tensor& expected =
          all.emplace_back(Tensor::zeros(row_.stacked(std::ssize(sources)), dtype_));
      for (std::int64_t i = 0; i < std::ssize(sources); ++i) {
        const Tensor token = entry_of(inputs[sources[i].member], sources[i].token);
        entry_of(expected, i).copy_from(per_choice ? entry_of(token, sources[i].choice) : token);
      }
      CHECK(same_bits(on_cpu(routing_.rows_of(e, rows)), expected));
    }
    CHECK(same_bits(on_cpu(rows), concatenated(all)));
  }

  void combine(bool per_choice) const {
    const Tensor entries = Tensor::zeros(shape_of(member_, true), dtype_);
    const Tensor rows = Tensor::zeros(row_.stacked(routing_.rows()), dtype_, device_);
    for (int expert = 0; expert < std::ssize(choices_.of_expert); ++expert) {
      const auto& sources = choices_.of_expert[expert];
      const Tensor results = sample(dtype_, row_.stacked(std::ssize(sources)), expert);
      const int local = expert - experts_.first_expert();
      if (local >= 0 && local < experts_.local_experts())
        routing_.rows_of(local, rows).copy_from(results);
      for (std::int64_t i = 0; i < std::ssize(sources); ++i) {
        if (sources[i].member != member_) continue;
        entry_of(entry_of(entries, sources[i].token), sources[i].choice)
            .copy_from(entry_of(results, i));
      }
    }
    const Tensor out = sample(dtype_, shape_of(member_, per_choice), 99).to(device_);
    per_choice ? experts_.combine_choices(routing_, rows, out)
               : experts_.combine(routing_, rows, out);
    CHECK(same_bits(on_cpu(out), per_choice ? entries : sums_of(entries)));
  }

 private:
  Shape shape_of(int member, bool per_choice) const {
    const Shape& choices = choices_.of_member[member].shape();
    return (per_choice ? row_.stacked(choices[1]) : row_).stacked(choices[0]);
  }

  Tensor sums_of(const Tensor& entries) const {
    const DType wide = dtype_ == DType::Float64 ? dtype_ : DType::Float32;
    const Tensor sums = Tensor::zeros(shape_of(member_, false), wide);
    for (std::int64_t token = 0; token < sums.shape()[0]; ++token) {
      const Tensor sum = entry_of(sums, token);
      for (const Tensor& term : entry_of(entries, token).unbind())
        sum.copy_from(serial_fold({sum, term.to(wide)}, ReduceOp::Sum));
    }
    return sums.to(dtype_);
  }

  ExpertParallel& experts_;
  const RandomChoices& choices_;
  const Routing& routing_;
  DType dtype_;
  Shape row_;
  int member_;
  Device device_;
};

/// Makes several routings at once, as a pipeline does. The first has no tokens on any member.
auto random_routings(const ProcessGroup& world, ExpertParallel& experts, int count,
                     unsigned& seed) {
  std::vector<std::pair<RandomChoices, Routing>> routed;
  for (const std::int64_t k : {2, 0, 1, 2, 5}) {
    const RandomChoices choices(world.size(), count, k, routed.empty() ? 0 : 9, ++seed);
    const Tensor& own = choices.of_member[world.rank()];
    routed.emplace_back(
        choices, experts.route(seed % 2 == 0 ? own : own.to(DType::Int32).to(world.device())));
  }
  return routed;
}

TEST_CASE("random routings move rows as a serial computation does" *
          doctest::test_suite("backends")) {
  const std::vector<std::pair<DType, Shape>> kinds{
      {DType::Float32, {}},  {DType::BFloat16, {19}}, {DType::Float64, {2, 3}}, {DType::Int8, {21}},
      {DType::Float16, {8}}, {DType::Float32, {0}},   {DType::Float32, {9}}};
  for (const int size : {1, 2, 5}) {
    run(world_of(size), [&](ProcessGroup& world) {
      unsigned seed = 0;
      for (const int count : {1, 3, 7}) {
        ExpertParallel experts(world, count);
        for (const auto& [choices, routing] : random_routings(world, experts, count, seed)) {
          const auto& [dtype, row] = kinds[++seed % kinds.size()];
          const RoutingCheck check(world, experts, choices, routing, dtype, row);
          check.dispatch(false);
          check.dispatch(true);
          if (dtype != DType::Int8) check.combine(false);
          check.combine(true);
        }
      }
    });
  }
}

TEST_CASE("combine adds in the order of the choices, and rounds once" *
          doctest::test_suite("backends")) {
  run(world_of(2), [](ProcessGroup& world) {
    ExpertParallel experts(world, 3);
    const Routing routing = experts.route(tensor({2, 1, 0, 1}).reshape({1, 4}));
    const auto sum_of = [&](const Tensor& terms) {
      const Tensor rows = Tensor::zeros({routing.rows()}, terms.dtype(), world.device());
      const Tensor sum = Tensor::zeros({1}, terms.dtype(), world.device());
      experts.dispatch_choices(routing, terms.reshape({1, 4}).to(world.device()), rows);
      experts.combine(routing, rows, sum);
      return on_cpu(sum).to(DType::Float32).to_vector<float>().front();
    };
    CHECK(sum_of(tensor({1e8F, 1.0F, -1e8F, 1.0F})) == 1);
    CHECK(sum_of(tensor({256.0F, 1.0F, 1.0F, 0.0F}).to(DType::BFloat16)) == 258);
  });
}

TEST_CASE("the lower ranks get the larger shares of experts") {
  const auto shares = [](int count) {
    return simulate(4, [&](ProcessGroup& world) {
      const ExpertParallel experts(world, count);
      return std::pair(experts.first_expert(), experts.local_experts());
    });
  };
  using Shares = std::vector<std::pair<int, int>>;
  CHECK(shares(6) == Shares{{0, 2}, {2, 2}, {4, 1}, {5, 1}});
  CHECK(shares(2) == Shares{{0, 1}, {1, 1}, {2, 0}, {2, 0}});
}

TEST_CASE("an expert out of range is an error on all members, which can go on" *
          doctest::test_suite("backends")) {
  run(world_of(3), [](ProcessGroup& world) {
    ExpertParallel experts(world, 3);
    for (const std::int64_t wrong : {std::int64_t{3}, std::int64_t{-2}, std::int64_t{1} << 32}) {
      const Tensor choices = tensor<std::int64_t>({0, 1, 2, world.rank() == 1 ? wrong : 0});
      const Caught error = caught<UsageError>(
          [&] { experts.route(choices.reshape({2, 2}).to(world.device()), at(7)); });
      CHECK_SAYS(error, fmt::format("job.cpp:7 on rank 1: token 1 chooses expert {}", wrong));
      CHECK(error.ranks == std::vector{1});
    }
    CHECK(experts.route(tensor({0, 1, 2}).reshape({3, 1})).rows() == 3);
  });
}

TEST_CASE("members that disagree on the experts or the routing get a mismatch" *
          doctest::test_suite("backends")) {
  const Tensor choices = tensor({0, 1}).reshape({2, 1});
  CHECK_FAILS(MismatchError, "route to 3 experts", run(world_of(2), [&](ProcessGroup& world) {
                ExpertParallel(world, 3 + world.rank()).route(choices);
              }));
  // The two routings have the same counts, and each is the first of its object.
  CHECK_FAILS(MismatchError, "dispatch by routing 2", run(world_of(2), [&](ProcessGroup& world) {
                std::array layers{ExpertParallel(world, 2), ExpertParallel(world, 2)};
                const std::array routings{layers[0].route(choices), layers[1].route(choices)};
                const Tensor rows = Tensor::zeros({2}, DType::Float32, world.device());
                layers[world.rank()].dispatch(routings[world.rank()], rows.clone(), rows);
                world.barrier();
              }));
}

TEST_CASE("mistakes with experts say what would fit") {
  simulate(2, [](ProcessGroup& world) {
    CHECK_FAILS(UsageError, "at least 1 expert", ExpertParallel(world, 0));
    ExpertParallel experts(world, 4);
    CHECK_FAILS(UsageError, "[tokens, k]", experts.route(tensor({0, 1})));
    CHECK_FAILS(UsageError, "int32 or int64", experts.route(Tensor::zeros({2, 2})));

    const Routing routing = experts.route(tensor({0, 1, 2, 3, 0, 2}).reshape({3, 2}));
    const Tensor tokens = Tensor::zeros({3, 5});
    const Tensor rows = Tensor::zeros({6, 5});
    CHECK_FAILS(UsageError, "placeholder", experts.dispatch({}, tokens, rows));
    CHECK_FAILS(UsageError, "another number of experts",
                ExpertParallel(world, 5).dispatch(routing, tokens, rows));
    CHECK_FAILS(UsageError, "another group",
                ExpertParallel(world.split(0).value(), 4).dispatch(routing, tokens, rows));
    CHECK_FAILS(UsageError, "experts 6 rows", experts.combine(routing, tokens, rows));
    CHECK_FAILS(UsageError, "experts 6 rows", experts.dispatch(routing, tokens, Tensor::zeros({})));
    CHECK_FAILS(UsageError, "must be [3, 2, 5]", experts.dispatch_choices(routing, tokens, rows));
    CHECK_FAILS(UsageError, "dispatch at job.cpp:7",
                experts.dispatch(routing, tokens.to(DType::Float64), rows, at(7)));
    CHECK_FAILS(UsageError, "overlaps", experts.dispatch(routing, rows.slice(0, 3), rows));
    CHECK_FAILS(
        UsageError, "const memory",
        experts.combine(routing, rows, Tensor::wrap(tokens.values<const float>()).reshape({3, 5})));
    CHECK_FAILS(UsageError, "combine_choices returns",
                experts.combine(routing, rows.to(DType::Int32), tokens.to(DType::Int32)));
    CHECK_FAILS(UsageError, "no local expert 2", routing.rows_of(2, rows));
    CHECK_FAILS(UsageError, "no local expert 0", Routing().rows_of(0, rows));
    CHECK_FAILS(UsageError, "experts 6 rows", routing.rows_of(0, tokens));

    CommHandle in_flight = world.iallreduce(tokens);
    CHECK_FAILS(RaceError, "job.cpp:8", experts.dispatch(routing, tokens, rows, at(8)));
    in_flight.wait();
    experts.dispatch(routing, tokens, rows);
  });
}

TEST_CASE("a graph holds the calls of an earlier routing, but not route" *
          doctest::test_suite("backends")) {
  run(world_of(2), [](ProcessGroup& world) {
    if (!detail::runs_on_gpu(world) && !virtual_gpus()) return;
    const Stream stream = Stream::create(world.device());
    const StreamScope scope(stream);
    ExpertParallel experts(world, 4);
    const Tensor choices = tensor({3, 0, 1, -1, -1, 2}).reshape({3, 2}).to(world.device());
    const Tensor tokens = Tensor::zeros({3}, DType::Float32, world.device());
    const Tensor rows = Tensor::zeros({4}, DType::Float32, world.device());
    Routing routing = experts.route(on_cpu(choices));
    const auto there_and_back = [&] {
      experts.dispatch(routing, tokens, rows);
      experts.combine(routing, rows, tokens);
    };
    CHECK_FAILS(UsageError, "use the routing once", Graph::capture(stream, there_and_back));
    CHECK_FAILS(UsageError, "graph cannot hold it",
                Graph::capture(stream, [&] { experts.route(choices); }));
    there_and_back();
    const Graph graph = Graph::capture(stream, there_and_back);

    routing = {};
    experts.route(tensor({-1, 0, 1, 2, 3, -1}).reshape({3, 2}).to(world.device()));
    tokens.copy_from(tensor({1.0F, 10.0F, 100.0F}));
    graph.launch(stream);
    CHECK(tokens.to_vector<float>() == std::vector<float>{2, 10, 100});
    world.barrier();
  });
}

TEST_CASE("a virtual GPU finds a missing wait for the experts' rows") {
  run(world_of("sim-virtual", 2), [](ProcessGroup& world) {
    ExpertParallel experts(world, 4);
    const Routing routing = experts.route(tensor({0, 1, 2, 3}).reshape({4, 1}));
    const Tensor rows = Tensor::zeros({4}, DType::Float32, world.device());
    experts.dispatch(routing, rows.clone(), rows, at(7));
    const StreamScope scope(Stream::create(world.device()));
    CHECK_FAILS(RaceError, "job.cpp:7", rows.clone());
  });
}

TEST_CASE("the experts' buffers stop growing while the counts change") {
  simulate(2, [](ProcessGroup& world) {
    constexpr std::int64_t kMostTokens = 200;
    constexpr std::int64_t kRowBytes = 1024;
    ExpertParallel experts(world, 4);
    std::mt19937 random(world.rank());
    std::int64_t most_rows = kMostTokens;
    std::set<std::size_t> sizes;
    for (std::int64_t count = 100; count <= kMostTokens; ++count) {
      const Tensor choices = Tensor::zeros({count, 1}, DType::Int32);
      for (int& expert : choices.values<int>()) expert = static_cast<int>(random() % 4);
      const Routing routing = experts.route(choices);
      const Tensor tokens = Tensor::zeros({count, kRowBytes / 4}, DType::Float32, Device::meta());
      const Tensor rows =
          Tensor::zeros({routing.rows(), kRowBytes / 4}, DType::Float32, Device::meta());
      experts.dispatch(routing, tokens, rows);
      experts.combine(routing, rows, tokens);
      most_rows = std::max(most_rows, routing.rows());
      sizes.insert(experts.bytes());
    }
    // Two buffers of rows, and four indices for each row. Each may be an eighth too large.
    CHECK(experts.bytes() <= most_rows * (2 * kRowBytes + 4 * 8) * 9 / 8);
    CHECK(sizes.size() < 33);
  });
}

/// What rank 0 gets from one layer of 32 experts, with choices that take the experts in turn.
struct ExpertPrediction {
  std::int64_t rows = 0;
  std::chrono::nanoseconds time{};
  std::int64_t peak_bytes = 0;

  bool operator==(const ExpertPrediction&) const = default;
};

ExpertPrediction predict_experts(const char* device, std::int64_t width, std::vector<int> play) {
  Config config = config_on("\"h100\"", 8);
  config.device = device;
  config.sim.play = std::move(play);
  ExpertPrediction result;
  run(config, [&](ProcessGroup& world) {
    ExpertParallel experts(world, 32);
    const Tensor choices = Tensor::zeros({256, 2}, DType::Int32);
    for (int i = 0; i < choices.numel(); ++i) choices.values<int>()[i] = i % 32;
    const Routing routing = experts.route(choices.to(world.device()));
    const Tensor tokens = Tensor::zeros({256, width}, DType::BFloat16, world.device());
    const Tensor rows = Tensor::zeros({routing.rows(), width}, DType::BFloat16, world.device());
    CHECK(routing.rows_of(3, rows).shape()[0] == 128);
    experts.dispatch(routing, tokens, rows);
    experts.combine(routing, rows, tokens);
    Stream::current(world.device()).synchronize();
    if (world.rank() == 0)
      result = {routing.rows(), world.now(), memory_use(world.device()).peak_bytes};
  });
  return result;
}

TEST_CASE("without values, experts take the time and memory of an even routing") {
  const ExpertPrediction small = predict_experts("meta", 64, {});
  CHECK(small == predict_experts("virtual", 64, {}));
  const ExpertPrediction large = predict_experts("meta", 1 << 20, {});
  CHECK(large.time > 10 * small.time);
  CHECK(large == predict_experts("meta", 1 << 20, {0}));
  CHECK(large == predict_experts("meta", 1 << 20, {0, 5}));
}

TEST_CASE("under the device meta, choices on the host are real, and few tokens spread evenly") {
  Config config = config_on("\"h100\"", 4);
  config.device = "meta";
  run(config, [](ProcessGroup& world) {
    ExpertParallel experts(world, 8);
    const Tensor first_expert = Tensor::zeros({1, 2}, DType::Int64);
    CHECK(experts.route(first_expert).rows() == (world.rank() == 0 ? 8 : 0));
    CHECK(experts.route(first_expert.to(world.device())).rows() == 2);
    CHECK(experts.route(first_expert.to(Device::meta())).rows() == 2);
  });
  config.sim.play = {2};
  CHECK_FAILS(UsageError, "chooses expert 8", run(config, [](ProcessGroup& world) {
                ExpertParallel(world, 8).route(Tensor::full({1, 1}, 8));
              }));
}

}  // namespace
}  // namespace rankwise::test
