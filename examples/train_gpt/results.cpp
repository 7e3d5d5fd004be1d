// Implements results.hpp. The model runs in a simulated world of one rank.

#include "results.hpp"

#include <array>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <rankwise/rankwise.hpp>

#include "model.hpp"
#include "report.hpp"

namespace gpt {
namespace {

constexpr int kSampleBytes = 300;
constexpr double kTemperature = 0.7;

/// Returns the logits of `length` tokens from `start` on.
using Logits = std::function<Tensor(const Tokens&, std::int64_t start, std::int64_t length)>;

void with_model(const Trained& trained, const std::function<void(const Logits&)>& use) {
  rankwise::simulate(1, [&](rankwise::ProcessGroup& world) {
    Settings settings;
    settings.initial = [&](const Weight& w) { return trained.weights.at(w.name).reshape(w.whole); };
    Model model(trained.sizes, Layout(world, {}), settings);
    use([&](const Tokens& tokens, std::int64_t start, std::int64_t length) {
      return model.logits(batch_of(tokens, std::array{start}, length, world));
    });
  });
}

/// Draws from the softmax, by taking the largest logit after adding Gumbel noise.
std::uint16_t draw(std::vector<float> logits, rankwise::Random& random) {
  for (float& x : logits)
    x = static_cast<float>(x / kTemperature - std::log(-std::log(random.uniform())));
  return static_cast<std::uint16_t>(std::ranges::max_element(logits) - logits.begin());
}

}  // namespace

std::string sample(const Trained& trained, Tokens prompt) {
  const std::int64_t context = std::ssize(prompt);
  with_model(trained, [&](const Logits& logits) {
    rankwise::Random random;
    for (int i = 0; i < kSampleBytes; ++i)
      prompt.push_back(draw(logits(prompt, i, context).unbind().back().to_vector<float>(), random));
  });
  const nlohmann::json text = std::string(prompt.begin() + context, prompt.end());
  return text.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void write_logits(const Trained& trained, const Tokens& tokens, std::int64_t length,
                  const std::string& file) {
  with_model(trained, [&](const Logits& logits) {
    const Tensor all = logits(tokens, 0, length);
    std::ofstream stream(file, std::ios::binary);
    stream.write(static_cast<const char*>(all.data()), static_cast<std::streamsize>(all.bytes()));
    if (!stream.flush()) throw std::runtime_error(file + ": it cannot be written");
  });
}

std::string hash_of(const Trained& trained) {
  Parameters parameters;
  for (const auto& [name, weight] : trained.weights) parameters.push_back({name, weight});
  return sha256_of(parameters);
}

}  // namespace gpt
