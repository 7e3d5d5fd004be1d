// An example of expert parallelism. It trains one layer of experts, of which each token chooses
// two, and compares the losses with those of one rank. A variable named `by_x` is the gradient with
// respect to x. docs/experts.md explains it.
//
//   rankwise run -n 8 -- experts

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <rankwise/rankwise.hpp>
#include <rankwise/train.hpp>

namespace {

using namespace rankwise;

constexpr int kExperts = 6;
constexpr int kChoices = 2;
constexpr int kWidth = 4;
constexpr int kTokens = 50;
constexpr int kSteps = 40;

Tensor zeros(const Shape& shape) { return Tensor::zeros(shape, DType::Float64); }

Tensor noise(const Shape& shape, std::uint64_t seed) {
  Tensor result = zeros(shape);
  Random random(seed);
  for (double& value : result.values<double>()) value = 2 * random.uniform() - 1;
  return result;
}

double& at(const Tensor& matrix, std::int64_t row, std::int64_t column) {
  return matrix.values<double>()[row * matrix.shape()[1] + column];
}

/// Adds x W to y.
void linear(const Tensor& x, const train::Parameter& w, const Tensor& y) {
  for (std::int64_t row = 0; row < x.shape()[0]; ++row) {
    for (int i = 0; i < kWidth; ++i) {
      for (int j = 0; j < y.shape()[1]; ++j) at(y, row, j) += at(x, row, i) * at(w.value, i, j);
    }
  }
}

/// Adds the gradient of W. The tokens are the model's input, so they need none.
void linear_backward(const Tensor& x, const train::Parameter& w, const Tensor& by_y) {
  for (std::int64_t row = 0; row < x.shape()[0]; ++row) {
    for (int i = 0; i < kWidth; ++i) {
      for (int j = 0; j < by_y.shape()[1]; ++j)
        at(w.gradient, i, j) += at(x, row, i) * at(by_y, row, j);
    }
  }
}

/// Chooses each token's experts with the highest scores. A gate is the sigmoid of such a score.
struct Router {
  Router(const Tensor& x, const train::Parameter& w)
      : choices(Tensor::zeros({x.shape()[0], kChoices}, DType::Int32)),
        gates(zeros(choices.shape())) {
    const Tensor scores = zeros({x.shape()[0], kExperts});
    linear(x, w, scores);
    for (std::int64_t t = 0; t < x.shape()[0]; ++t) {
      for (int c = 0; c < kChoices; ++c) {
        const std::span own = scores.slice(t, t + 1).values<double>();
        const auto best = std::ranges::max_element(own);
        choices.values<int>()[t * kChoices + c] = static_cast<int>(best - own.begin());
        at(gates, t, c) = 1 / (1 + std::exp(-std::exchange(*best, -HUGE_VAL)));
      }
    }
  }

  void backward(const Tensor& x, const train::Parameter& w, const Tensor& by_gates) const {
    const Tensor by_scores = zeros({x.shape()[0], kExperts});
    for (std::int64_t t = 0; t < x.shape()[0]; ++t) {
      for (int c = 0; c < kChoices; ++c) {
        at(by_scores, t, choices.values<int>()[t * kChoices + c]) =
            at(by_gates, t, c) * at(gates, t, c) * (1 - at(gates, t, c));
      }
    }
    linear_backward(x, w, by_scores);
  }

  Tensor choices;
  Tensor gates;
};

/// Returns each row times its gate.
Tensor gated(const Tensor& rows, const Tensor& gates) {
  Tensor result = rows.clone();
  for (std::int64_t i = 0; i < rows.numel(); ++i)
    result.values<double>()[i] *= gates.values<double>()[i / kWidth];
  return result;
}

/// Returns the dot product of each pair of rows.
Tensor dots(const Tensor& a, const Tensor& b) {
  Tensor result = zeros({a.shape()[0]});
  for (std::int64_t i = 0; i < a.numel(); ++i)
    result.values<double>()[i / kWidth] += a.values<double>()[i] * b.values<double>()[i];
  return result;
}

/// Adds to `loss` half the squared distance from y to |x|, and returns the gradient of y.
Tensor loss_backward(const Tensor& x, const Tensor& y, double& loss) {
  Tensor by_y = y.clone();
  for (std::int64_t i = 0; i < y.numel(); ++i) {
    const double error = by_y.values<double>()[i] -= std::abs(x.values<double>()[i]);
    loss += error * error / 2;
  }
  return by_y;
}

train::Parameter parameter(const std::string& name, const Shape& shape, std::uint64_t seed) {
  return {name, noise(shape, seed), zeros(shape)};
}

std::vector<double> train_experts(ProcessGroup& world) {
  const Mesh mesh(world, {{"dp", -1}, {"ep", std::gcd(world.size(), 4)}});
  train::ExpertParallel exchange(mesh["ep"], kExperts);
  const train::Parameter router = parameter("router", {kWidth, kExperts}, kExperts);
  train::Parameters weights;
  for (int e = 0; e < exchange.local_experts(); ++e) {
    const int expert = exchange.first_expert() + e;
    weights.push_back(parameter(fmt::format("expert{}", expert), {kWidth, kWidth}, expert));
  }

  train::DataParallel dense(world, {router});
  train::DataParallel experts(mesh["dp"], weights);
  dense.add_experts(experts);
  train::GradientGuard guard(world, dense.parameters(), {.max_norm = 1});
  train::AdamW optimizer(dense.parameters(), {.learning_rate = 0.05});

  std::vector<double> losses;
  for (int step = 0; step < kSteps; ++step) {
    const Tensor batch = noise({kTokens, kWidth}, 100 + step);
    double loss = 0;
    dense.compute_gradients([&](int part) {
      const Tensor x = batch.slice(kTokens * part / world.size(),  //
                                   kTokens * (part + 1) / world.size());
      const Router top(x, router);
      const train::Routing routing = exchange.route(top.choices);
      const Tensor rows = zeros({routing.rows(), kWidth});
      const Tensor gates = zeros({routing.rows()});
      exchange.dispatch(routing, x, rows);
      exchange.dispatch_choices(routing, top.gates, gates);
      const Tensor results = zeros(rows.shape());
      for (int e = 0; e < exchange.local_experts(); ++e)
        linear(routing.rows_of(e, rows), weights[e], routing.rows_of(e, results));
      const Tensor y = zeros(x.shape());
      exchange.combine(routing, gated(results, gates), y);

      const Tensor by_gated = zeros(rows.shape());
      exchange.dispatch(routing, loss_backward(x, y, loss), by_gated);
      const Tensor by_results = gated(by_gated, gates);
      for (int e = 0; e < exchange.local_experts(); ++e)
        linear_backward(routing.rows_of(e, rows), weights[e], routing.rows_of(e, by_results));
      const Tensor by_gates = zeros(top.gates.shape());
      exchange.combine_choices(routing, dots(by_gated, results), by_gates);
      top.backward(x, router, by_gates);
      return x.shape()[0];
    });
    if (guard.admit()) optimizer.step();
    losses.push_back(sum_across(world, loss) / kTokens);
  }
  return losses;
}

}  // namespace

int main() try {
  const std::vector<double> expected = simulate(1, train_experts).front();
  run([&](ProcessGroup& world) {
    const std::vector<double> losses = train_experts(world);
    if (!std::ranges::equal(losses, expected,
                            [](double a, double b) { return std::abs(a - b) < 1e-9; })) {
      throw std::runtime_error("the losses differ from one rank's");
    }
    if (world.rank() == 0) {
      fmt::print("{} experts on {} ranks: the loss fell from {:.3f} to {:.3f}, as on one rank\n",
                 kExperts, world.size(), losses.front(), losses.back());
    }
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "experts: %s\n", error.what());
  return 1;
}
