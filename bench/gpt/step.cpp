// Times the step of examples/train_gpt without parallelism, with data parallelism and with ZeRO 3.
// The three take turns in the same processes. bench/gpt/compare.py runs it beside PyTorch.
//
//   rankwise run -n 2 -- bench_gpt MODEL SEQ SEQUENCES_PER_RANK STEPS
//
// For each step it prints the way, and the seconds of the gradients and of the whole step.

#include <fmt/format.h>

#include <chrono>
#include <cstring>
#include <numeric>
#include <ranges>
#include <rankwise/rankwise.hpp>

#include "model.hpp"
#include "tokens.hpp"

namespace {

using namespace rankwise;

/// One way to run the step.
struct Way {
  Way(std::string its_name, const ProcessGroup& group, const train::Parameters& parameters,
      std::function<void()> gradients)
      : name(std::move(its_name)),
        compute_gradients(std::move(gradients)),
        guard(group, parameters, {.max_norm = 1}),
        optimizer(parameters, {.learning_rate = 1e-4}) {}

  std::string name;
  std::function<void()> compute_gradients;
  train::GradientGuard guard;
  train::AdamW optimizer;
};

/// Runs the modules on plain tensors, with no Replicas and no Pipeline.
Way alone(const ProcessGroup& self, const gpt::Sizes& sizes, const gpt::Batch& batch) {
  const auto modules = gpt::modules_of(sizes, gpt::Layout(self, {}), 0, 1);
  std::map<std::string, train::Parameters> lent;
  train::Parameters all;
  for (const gpt::Module& module : modules) {
    if (lent.contains(module.name)) continue;
    for (const gpt::Weight& weight : module.weights) {
      all.push_back({weight.name, gpt::initial_values(self, sizes.width, weight),
                     Tensor::zeros(weight.whole)});
      lent[module.name].push_back(all.back());
    }
  }
  return {"alone", self, all, [=] {
            for (const train::Parameter& p : all)
              std::memset(p.gradient.data(), 0, p.gradient.bytes());
            std::vector<gpt::Backward> passes;
            gpt::Hidden hidden;
            for (const gpt::Module& module : modules) {
              gpt::Output output = module.forward(lent.at(module.name), batch, hidden);
              hidden = output.hidden;
              passes.push_back(std::move(output.backward));
            }
            for (const gpt::Module& module : modules | std::views::reverse) {
              hidden = passes.back()(lent.at(module.name), hidden);
              passes.pop_back();
            }
          }};
}

Way along(const char* axis, const ProcessGroup& world, const gpt::Sizes& sizes,
          const gpt::Batch& batch) {
  gpt::Settings settings;
  settings.micro_batches = world.size();
  settings.initial = std::bind_front(gpt::initial_values, world, sizes.width);
  const auto model =
      std::make_shared<gpt::Model>(sizes, gpt::Layout(world, {{axis, -1}}), settings);
  return {axis, world, model->replicas().parameters(),
          [=] { model->compute_gradients([&](int) { return batch; }); }};
}

void time_step(const ProcessGroup& world, Way& way) {
  using Clock = std::chrono::steady_clock;
  world.barrier();
  const auto start = Clock::now();
  const auto seconds = [&] { return std::chrono::duration<double>(Clock::now() - start).count(); };
  way.compute_gradients();
  const double gradients = seconds();
  if (way.guard.admit()) way.optimizer.step();
  const double step = seconds();
  const std::string line =
      fmt::format("{} {} {}", way.name, max_across(world, gradients), max_across(world, step));
  if (world.rank() == 0) fmt::print("{}\n", line);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5) throw std::runtime_error("usage: bench_gpt MODEL SEQ SEQUENCES_PER_RANK STEPS");
  const gpt::Sizes sizes = gpt::Sizes::of(argv[1]);
  const int length = std::stoi(argv[2]);
  std::vector<std::int64_t> starts(std::stoi(argv[3]));
  std::iota(starts.begin(), starts.end(), 0);
  run([&](ProcessGroup& world) {
    const ProcessGroup self = world.split(world.rank()).value();
    gpt::Tokens tokens(length + starts.size());
    for (auto& token : tokens)
      token = static_cast<std::uint16_t>(rank_random(world).below(sizes.vocabulary));
    const gpt::Batch batch =
        gpt::batch_of(tokens, starts, length, self, Tensor::zeros({1}, DType::Float64));
    std::array ways{alone(self, sizes, batch), along("dp", world, sizes, batch),
                    along("fsdp", world, sizes, batch)};
    for (int step = std::stoi(argv[4]); step > 0; --step) {
      for (Way& way : ways) time_step(world, way);
    }
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_gpt: %s\n", error.what());
  return 1;
}
