// Trains a small mixture of experts with top-2 gates through ExpertParallel and add_experts(), and
// compares each layout with one rank. One rank's gradients are checked by finite differences.

#include <fmt/format.h>

#include <cmath>
#include <map>
#include <numeric>
#include <rankwise/train.hpp>

#include "scratch.hpp"
#include "testing.hpp"
#include "train/matrices.hpp"

namespace rankwise::test::mixture {
namespace {

using train::Parameters;
using Tensors = std::map<std::string, Tensor>;

constexpr int kLayers = 2;
constexpr int kExperts = 4;
constexpr int kIdleExpert = 1;  // No token chooses it.
constexpr int kWidth = 3;
constexpr int kTokens = 17;
constexpr double kMaxNorm = 0.5;

std::string router_name(int layer) { return fmt::format("layer{}.router", layer); }
std::string expert_name(int layer, int e) { return fmt::format("layer{}.expert{}", layer, e); }

Tensors first_weights() {
  Tensors weights;
  for (int layer = 0; layer < kLayers; ++layer) {
    weights[router_name(layer)] = noise({kWidth, kExperts}, 10 * layer + 9);
    for (int e = 0; e < kExperts; ++e)
      weights[expert_name(layer, e)] = noise({kWidth, kWidth}, 10 * layer + e);
  }
  return weights;
}

Tensor tokens_of(int step) { return noise({kTokens, kWidth}, 100 + step); }

/// Each token's two experts with the highest scores, and the sigmoids of those scores.
struct TopTwo {
  explicit TopTwo(const Tensor& scores)
      : choices(Tensor::zeros({scores.shape()[0], 2}, DType::Int32)),
        gates(Tensor::zeros({scores.shape()[0], 2, 1}, DType::Float64)) {
    for (std::int64_t i = 0; i < choices.numel(); ++i) {
      const std::span own = scores.values<double>().subspan(i / 2 * kExperts, kExperts);
      std::vector order{0, 1, 2, 3};
      std::erase(order, kIdleExpert);
      std::ranges::sort(order, [&](int a, int b) { return own[a] > own[b]; });
      choices.values<int>()[i] = order[i % 2];
      gates.values<double>()[i] = 1 / (1 + std::exp(-own[order[i % 2]]));
    }
  }

  Tensor choices;
  Tensor gates;
};

/// Returns the mean loss of the first step, token by token. A layer adds to each token x the sum of
/// gate * x W over its two experts, and a token's loss is half its squared length at the end.
double serial_loss(const Tensors& weights) {
  const Tensor x = tokens_of(0);
  for (int layer = 0; layer < kLayers; ++layer) {
    const TopTwo top(product(x, weights.at(router_name(layer))));
    const Tensor in = x.clone();
    for (std::int64_t i = 0; i < top.choices.numel(); ++i) {
      const Tensor& weight = weights.at(expert_name(layer, top.choices.values<int>()[i]));
      add_to(x.slice(i / 2, i / 2 + 1), product(top.gates.reshape({2 * kTokens, 1}).slice(i, i + 1),
                                                product(in.slice(i / 2, i / 2 + 1), weight)));
    }
  }
  double loss = 0;
  for (const double value : x.values<double>()) loss += value * value / 2;
  return loss / kTokens;
}

/// Returns the rows, each multiplied by its element of the column.
Tensor scaled_rows(const Tensor& rows, const Tensor& column) {
  return zipped(rows, product(column, Tensor::full({1, kWidth}, 1.0)), std::multiplies());
}

/// Weights of one parameter for each unit, under DataParallel (`zero` is 0) or sharding.
class Weights {
 public:
  Weights(const ProcessGroup& group, std::vector<std::string> names, int zero, int rounds)
      : names_(std::move(names)) {
    const Tensors first = first_weights();
    const int micro_batches = rounds * group.size();
    std::vector<train::Unit> units;
    for (const std::string& name : names_) {
      const Tensor value = first.at(name).to(group.device());
      whole_.push_back({name, value, value.clone()});
      units.push_back({name, {{name, value.shape(), DType::Float64}}});
    }
    if (zero == 0) {
      plain_.emplace(group, whole_, train::DataParallelOptions{.micro_batches = micro_batches});
      return;
    }
    shards_.emplace(
        group, units,
        [&](std::size_t unit, const Parameters& p) { p[0].value.copy_from(whole_[unit].value); },
        train::ShardingOptions{.sharding = static_cast<train::Sharding>(zero),
                               .micro_batches = micro_batches});
  }

  train::Replicas& replicas() {
    return shards_ ? static_cast<train::Replicas&>(*shards_) : *plain_;
  }

  void use(const std::string& name, bool backward,
           const std::function<void(const train::Parameter&)>& function) {
    const std::size_t unit = std::ranges::find(names_, name) - names_.begin();
    if (!shards_) return function(whole_.at(unit));
    const auto lend = [&](const Parameters& p) { function(p[0]); };
    backward ? shards_->backward(unit, lend) : shards_->forward(unit, lend);
  }

 private:
  std::vector<std::string> names_;
  Parameters whole_;
  std::optional<train::DataParallel> plain_;
  std::optional<train::ShardedDataParallel> shards_;
};

struct Layout {
  int pp = 1;
  int dp = 1;
  int ep = 1;
  int zero = 0;
  bool queued = false;
  bool skips = false;  // Whether an expert without rows is skipped, instead of being called unused.
  std::optional<int> experts_zero;

  int size() const { return pp * dp * ep; }
  std::string text() const {
    return fmt::format("pp {} dp {} ep {} zero {} and {} queued {} skips {}", pp, dp, ep, zero,
                       experts_zero.value_or(zero), queued, skips);
  }
};

/// What a step leaves: its norm, the clipped gradients and the new weights.
struct Outcome {
  double norm = 0;
  Tensors gradients;
  Tensors weights;
};

class Trainer {
 public:
  static constexpr int kRounds = 2;

  Trainer(const ProcessGroup& world, const Layout& layout)
      : layout_(layout),
        device_(world.device()),
        mesh_(world, {{"pp", layout.pp}, {"dp", layout.dp}, {"ep", layout.ep}}),
        first_layer_(mesh_["pp"].rank() * kLayers / layout.pp),
        end_layer_(first_layer_ + kLayers / layout.pp),
        exchange_(mesh_["ep"], kExperts),
        dense_(mesh_.join({"dp", "ep"}), names(false), layout.zero, kRounds),
        experts_(mesh_["dp"], names(true), layout.experts_zero.value_or(layout.zero), kRounds),
        pipeline_(mesh_["pp"], train::one_f_one_b(layout.pp, kRounds)) {
    dense_.replicas().add_experts(experts_.replicas());
    guard_.emplace(world, parameters(), train::GuardOptions{.max_norm = kMaxNorm});
    optimizer_.emplace(parameters(), train::AdamWOptions{.learning_rate = 0.05});
  }

  const Parameters& parameters() { return dense_.replicas().parameters(); }
  train::State state() { return dense_.replicas().state().add(optimizer_->state()); }

  Outcome step(int number) {
    // The micro-batches grow from empty ones to large ones.
    const auto input = [&, all = tokens_of(number)](int micro_batch) {
      const int count = kRounds * layout_.dp * layout_.ep;
      const auto start = [&](int i) { return kTokens * i * i / (count * count); };
      return all.slice(start(micro_batch), start(micro_batch + 1));
    };
    CHECK((layout_.pp == 1 ? plain_step(input) : pipeline_step(input)) == kTokens);
    REQUIRE(guard_->admit());
    optimizer_->step();
    Outcome outcome{guard_->norm()};
    for (const train::Parameter& p : parameters()) {
      outcome.gradients[p.name] = on_cpu(p.gradient);
      outcome.weights[p.name] = on_cpu(p.value);
    }
    return outcome;
  }

  void check_step(int number, const Outcome& expected) {
    const Outcome got = step(number);
    CHECK(got.norm == doctest::Approx(expected.norm).epsilon(1e-12));
    for (const train::Parameter& p : parameters()) {
      INFO(layout_.text(), ", step ", number, ": ", p.name);
      const auto own = [&](const Tensors& all) {
        return part_of(all.at(p.name), p.part, p.value.shape());
      };
      CHECK(near(got.gradients.at(p.name), own(expected.gradients)));
      CHECK(near(got.weights.at(p.name), own(expected.weights)));
    }
  }

 private:
  using Input = std::function<Tensor(int micro_batch)>;

  /// What a layer keeps from its forward pass. All but `top` and `in` are the experts' rows.
  struct Saved {
    TopTwo top;
    Tensor in;
    train::Routing routing;
    Tensor rows;
    Tensor gates;
    Tensor results;
  };

  std::vector<std::string> names(bool of_experts) const {
    std::vector<std::string> result;
    for (int layer = first_layer_; layer < end_layer_; ++layer) {
      if (!of_experts) result.push_back(router_name(layer));
      for (int e = 0; of_experts && e < exchange_.local_experts(); ++e)
        result.push_back(expert_name(layer, exchange_.first_expert() + e));
    }
    return result;
  }

  bool skips(const Saved& s, int expert) const {
    return layout_.skips && s.routing.rows_of(expert, s.rows).numel() == 0;
  }

  std::int64_t plain_step(const Input& input) {
    const auto both_passes = [&](int micro_batch) {
      return backward(micro_batch, forward(micro_batch, input(micro_batch))).shape()[0];
    };
    if (!layout_.queued) return dense_.replicas().compute_gradients(both_passes);
    return dense_.replicas().queue_gradients(both_passes).to_vector<std::int64_t>().front();
  }

  std::int64_t pipeline_step(const Input& input) {
    const auto shape = [&](int micro_batch) { return input(micro_batch).shape(); };
    const train::Stage stage{
        .input_shape = shape,
        .output_shape = shape,
        .dtype = DType::Float64,
        .forward =
            [&](const train::MicroBatch& b) {
              b.output.copy_from(
                  forward(b.index, first_layer_ == 0 ? input(b.index) : on_cpu(b.input)));
            },
        .loss =
            [](const train::MicroBatch& b) {
              b.output_gradient.copy_from(b.output);
              return b.output.shape()[0];
            },
        .backward =
            [&](const train::MicroBatch& b) {
              const Tensor by_input = backward(b.index, on_cpu(b.output_gradient));
              if (first_layer_ > 0) b.input_gradient.copy_from(by_input);
            }};
    return pipeline_.compute_gradients(dense_.replicas(), stage);
  }

  /// Makes one of the four calls that move rows, on the rank's device.
  template <class Call>
  Tensor moved(Call call, const train::Routing& routing, const Tensor& in, const Shape& shape) {
    const Tensor out = Tensor::zeros(shape, DType::Float64, device_);
    (exchange_.*call)(routing, in.to(device_), out, std::source_location::current());
    return on_cpu(out);
  }

  Tensor forward(int micro_batch, Tensor x) {
    using train::ExpertParallel;
    for (int layer = first_layer_; layer < end_layer_; ++layer) {
      Tensor scores;
      dense_.use(router_name(layer), false, [&](const auto& p) { scores = product(x, p.value); });
      Saved& s = saved_[micro_batch].emplace_back(Saved{TopTwo(scores), x});
      s.routing = exchange_.route(s.top.choices.to(device_));
      s.rows = moved(&ExpertParallel::dispatch, s.routing, x, {s.routing.rows(), kWidth});
      s.gates =
          moved(&ExpertParallel::dispatch_choices, s.routing, s.top.gates, {s.routing.rows(), 1});
      s.results = s.rows.clone();
      for (int e = 0; e < exchange_.local_experts(); ++e) {
        if (skips(s, e)) continue;
        experts_.use(expert_name(layer, exchange_.first_expert() + e), false, [&](const auto& p) {
          s.routing.rows_of(e, s.results).copy_from(product(s.routing.rows_of(e, s.rows), p.value));
        });
      }
      x = moved(&ExpertParallel::combine, s.routing, scaled_rows(s.results, s.gates), x.shape());
      add_to(x, s.in);
    }
    return x;
  }

  /// A variable named `by_x` is the gradient with respect to x.
  Tensor backward(int micro_batch, Tensor by_x) {
    using train::ExpertParallel;
    for (int layer = end_layer_; layer-- > first_layer_; saved_[micro_batch].pop_back()) {
      const Saved& s = saved_[micro_batch].back();
      const Tensor by_scaled = moved(&ExpertParallel::dispatch, s.routing, by_x, s.rows.shape());
      const Tensor by_rows = backward_of_experts(layer, s, scaled_rows(by_scaled, s.gates));
      const Tensor by_gates = moved(
          &ExpertParallel::combine_choices, s.routing,
          product(zipped(by_scaled, s.results, std::multiplies()), Tensor::full({kWidth, 1}, 1.0)),
          s.top.gates.shape());
      by_x = zipped(by_x, moved(&ExpertParallel::combine, s.routing, by_rows, by_x.shape()),
                    std::plus());

      const Tensor by_scores = Tensor::zeros({by_x.shape()[0], kExperts}, DType::Float64);
      for (std::int64_t i = 0; i < by_gates.numel(); ++i) {
        const double gate = s.top.gates.values<double>()[i];
        by_scores.values<double>()[i / 2 * kExperts + s.top.choices.values<int>()[i]] =
            by_gates.values<double>()[i] * gate * (1 - gate);
      }
      dense_.use(router_name(layer), true, [&](const auto& p) {
        p.gradient.copy_from(product(transposed(s.in), by_scores));
        add_to(by_x, product(by_scores, transposed(p.value)));
      });
    }
    return by_x;
  }

  Tensor backward_of_experts(int layer, const Saved& s, const Tensor& by_results) {
    Tensor by_rows = by_results.clone();
    for (int e = exchange_.local_experts(); e-- > 0;) {
      if (skips(s, e)) continue;
      experts_.use(expert_name(layer, exchange_.first_expert() + e), true, [&](const auto& p) {
        const Tensor own = s.routing.rows_of(e, by_results);
        if (own.numel() == 0) return experts_.replicas().unused(p.name);
        p.gradient.copy_from(product(transposed(s.routing.rows_of(e, s.rows)), own));
        s.routing.rows_of(e, by_rows).copy_from(product(own, transposed(p.value)));
      });
    }
    return by_rows;
  }

  Layout layout_;
  Device device_;
  Mesh mesh_;
  int first_layer_;
  int end_layer_;
  train::ExpertParallel exchange_;
  Weights dense_;
  Weights experts_;
  train::Pipeline pipeline_;
  std::optional<train::GradientGuard> guard_;
  std::optional<train::AdamW> optimizer_;
  std::map<int, std::vector<Saved>> saved_;
};

const std::vector<Outcome>& one_rank() {
  static const std::vector<Outcome> outcomes =
      simulate(1, [](ProcessGroup& world) {
        Trainer trainer(world, {});
        return std::vector{trainer.step(0), trainer.step(1), trainer.step(2)};
      }).front();
  return outcomes;
}

void check_layout(const Layout& layout) {
  const std::vector<Outcome>& expected = one_rank();
  run(world_of(layout.size()), [&](ProcessGroup& world) {
    Trainer trainer(world, layout);
    for (int step = 0; step < 2; ++step) trainer.check_step(step, expected[step]);
  });
}

TEST_CASE("one rank's mixture of experts has the gradients that finite differences give") {
  const Outcome& first = one_rank().front();
  REQUIRE(first.norm > kMaxNorm);
  const Tensors weights = first_weights();
  for (const auto& [name, weight] : weights) {
    constexpr double kChange = 1e-6;
    // The loss is changed along one random direction, which every element takes part in.
    const Tensor direction = noise(weight.shape(), 7);
    const auto loss_at = [&, &name = name, &weight = weight](double change) {
      Tensors changed = weights;
      changed[name] = zipped(weight, direction, [&](double w, double d) { return w + change * d; });
      return serial_loss(changed);
    };
    const std::vector terms =
        zipped(first.gradients.at(name), direction, std::multiplies()).to_vector<double>();
    const double slope = std::reduce(terms.begin(), terms.end()) * first.norm / kMaxNorm;
    CHECK(slope == doctest::Approx((loss_at(kChange) - loss_at(-kChange)) / (2 * kChange)));

    const bool is_idle = name.ends_with(fmt::format("expert{}", kIdleExpert));
    CHECK(same_bits(one_rank().back().weights.at(name), weight) == is_idle);
  }
}

TEST_CASE("a mixture of experts trains as on one rank" * doctest::test_suite("backends")) {
  for (const int zero : {0, 1, 2, 3})
    check_layout({.dp = 2, .ep = 2, .zero = zero, .skips = zero > 1});
  check_layout({.ep = 5, .zero = 3});  // The last rank has no expert.
}

TEST_CASE("a mixture of experts trains as on one rank in queued steps" *
          doctest::test_suite("backends")) {
  for (const int zero : {0, 3}) check_layout({.dp = 2, .ep = 2, .zero = zero, .queued = true});
}

TEST_CASE("a mixture of experts trains as on one rank in other meshes") {
  for (const int zero : {0, 1, 2, 3}) {
    check_layout({.dp = 3, .zero = zero, .experts_zero = 3 - zero});
    check_layout({.dp = 2, .ep = 5, .zero = zero});
    check_layout({.pp = 2, .dp = 2, .ep = 2, .zero = zero, .skips = zero % 2 == 1});
  }
}

TEST_CASE("a mixture of experts resumes with another number of expert ranks" *
          doctest::test_suite("checkpoints")) {
  const std::vector<Outcome>& expected = one_rank();
  const Scratch scratch;
  const std::array layouts{Layout{.dp = 2, .ep = 2, .zero = 3}, Layout{.ep = 5},
                           Layout{.dp = 2, .ep = 3, .zero = 1}};
  for (int step = 0; step < std::ssize(layouts); ++step) {
    run(world_of(layouts[step].size()), [&](ProcessGroup& world) {
      Trainer trainer(world, layouts[step]);
      train::Checkpoints checkpoints(world, scratch / "run");
      REQUIRE(checkpoints.load_latest(trainer.state()).value_or(0) == step);
      trainer.check_step(step, expected[step]);
      checkpoints.save(step + 1, trainer.state());
    });
  }
}

TEST_CASE("experts that share one tensor are clipped and resumed by its part" *
          doctest::test_suite("checkpoints")) {
  const Scratch scratch;
  const Tensor whole = noise({kExperts, kWidth}, 1);
  for (const int ep : {3, 5, 2}) {
    simulate(2 * ep, [&](ProcessGroup& world) {
      const Mesh mesh(world, {{"dp", 2}, {"ep", ep}});
      const train::ExpertParallel exchange(mesh["ep"], kExperts);
      const int first = exchange.first_expert();
      const Tensor own = whole.slice(first, first + exchange.local_experts());
      const train::Parameter stacked{"experts", Tensor::zeros(own.shape(), DType::Float64),
                                     own.clone(), train::Part{whole.shape(), {first, 0}}};
      train::DataParallel dense(world, {});
      train::DataParallel experts(mesh["dp"], {stacked});
      dense.add_experts(experts);
      dense.compute_gradients([&](int) { return stacked.gradient.copy_from(own), 1; });
      train::GradientGuard guard(world, dense.parameters());
      CHECK(guard.admit());
      const Tensor flat = whole.reshape({1, whole.numel()});
      const double square = product(flat, transposed(flat)).values<double>().front();
      CHECK(guard.norm() == doctest::Approx(std::sqrt(square) / ep));

      train::Checkpoints checkpoints(world, scratch / "run");
      const std::optional<std::int64_t> step = checkpoints.load_latest(dense.state());
      if (!step) stacked.value.copy_from(own);
      CHECK(step.has_value() == (ep != 3));
      CHECK(same_bits(stacked.value, own));
      checkpoints.save(step.value_or(0) + 1, dense.state());
    });
  }
}

}  // namespace
}  // namespace rankwise::test::mixture
