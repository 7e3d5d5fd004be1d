// Implements sizes.hpp. A config that asks for other arithmetic than the example's is refused.

#include "sizes.hpp"

#include <fmt/format.h>

#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

namespace gpt {
namespace {

using nlohmann::json;

const std::map<std::string, Sizes> kPresets{{"tiny", {4, 64, 4, 64, kBytes}},
                                            {"gpt2", {12, 768, 12}},
                                            {"gpt2-xl", {48, 1600, 25}},
                                            {"gpt3-175b", {96, 12288, 96, 2048}}};

json fixed_settings() {
  return {{"model_type", "gpt2"},        {"activation_function", "gelu_new"},
          {"layer_norm_epsilon", 1e-5},  {"scale_attn_weights", true},
          {"tie_word_embeddings", true}, {"scale_attn_by_inverse_layer_idx", false}};
}

Sizes parse(const json& config) {
  const json settings = fixed_settings();
  for (const auto& [key, value] : settings.items()) {
    if (config.contains(key) && config[key] != value)
      throw std::runtime_error(fmt::format("\"{}\" must be {}", key, value.dump()));
  }
  const auto size = [&](const char* key) {
    if (!config.contains(key)) throw std::runtime_error(fmt::format("it lacks \"{}\"", key));
    const json& value = config[key];
    if (!value.is_number() || value < 1 || value > 1 << 20 || value != value.get<std::int64_t>())
      throw std::runtime_error(fmt::format(
          "\"{}\" is {}, but must be a whole number from 1 to 2^20", key, value.dump()));
    return value.get<std::int64_t>();
  };
  Sizes sizes{size("n_layer"), size("n_embd"), size("n_head"), size("n_positions"),
              size("vocab_size")};
  if (!config.value("n_inner", json()).is_null()) sizes.inner = size("n_inner");
  if (sizes.width % sizes.heads != 0) throw std::runtime_error(R"("n_head" must divide "n_embd")");
  return sizes;
}

}  // namespace

Sizes Sizes::of(const std::string& model) {
  if (kPresets.contains(model) && !std::filesystem::exists(model)) return kPresets.at(model);
  std::filesystem::path file = model;
  if (is_directory(file)) file /= "config.json";
  try {
    std::ifstream stream(file);
    if (!stream) throw std::runtime_error("it cannot be read, and no preset has that name");
    if (file.extension() == ".safetensors") throw std::runtime_error("name its folder instead");
    return parse(json::parse(stream, nullptr, true, /*ignore_comments=*/true));
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("{}: {}", file.string(), error.what()));
  }
}

void Sizes::write_config(const std::filesystem::path& file) const {
  json config = fixed_settings();
  config.update({{"architectures", {"GPT2LMHeadModel"}},
                 {"n_layer", layers},
                 {"n_embd", width},
                 {"n_head", heads},
                 {"n_positions", positions},
                 {"vocab_size", vocabulary},
                 {"n_inner", inner},
                 {"bos_token_id", vocabulary - 1},
                 {"eos_token_id", vocabulary - 1},
                 {"attn_pdrop", 0.0},
                 {"embd_pdrop", 0.0},
                 {"resid_pdrop", 0.0}});
  if (!(std::ofstream(file) << config.dump(2) << '\n' << std::flush))
    throw std::runtime_error(fmt::format("{}: it cannot be written", file.string()));
}

}  // namespace gpt
