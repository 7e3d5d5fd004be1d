// Implements files.hpp.

#include "files.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace gpt {

namespace fs = std::filesystem;
namespace train = rankwise::train;

void load_pretrained(const rankwise::ProcessGroup& world, const Job& job,
                     const train::State& state) {
  const std::vector<std::string> names = train::safetensors_names(job.options.model);
  const auto has = [&](const std::string& name) { return std::ranges::count(names, name) > 0; };
  const std::string prefix = has("transformer.wte.weight") ? "transformer." : "";
  if (has(fmt::format("{}h.{}.ln_1.weight", prefix, job.sizes.layers)))
    throw std::runtime_error(job.options.model + ": its weights have more layers than its config");
  train::load_safetensors(world, job.options.model, train::State().add(state, prefix));
}

train::State require_same_sizes(train::Checkpoints& checkpoints, const Job& job) {
  const std::map<std::string, std::int64_t> sizes{
      {"layers", job.sizes.layers}, {"width", job.sizes.width},
      {"heads", job.sizes.heads},   {"experts", job.sizes.experts},
      {"seq", job.options.seq},     {"tokens", std::ssize(job.tokens)}};
  train::State state;
  std::map<std::string, Tensor> stored;
  for (const auto& [name, size] : sizes)
    state.add("gpt/" + name, stored[name] = Tensor::full({}, size));
  checkpoints.load_latest(state);
  for (const auto& [name, size] : sizes) {
    if (const std::int64_t old = stored[name].values<std::int64_t>()[0]; old != size) {
      throw std::runtime_error(fmt::format("the checkpoint in {} has {}={}, but this run has {}",
                                           job.options.checkpoint, name, old, size));
    }
  }
  return state;
}

void export_model(const Job& job) {
  const fs::path folder = job.options.export_folder;
  train::export_checkpoint(job.options.checkpoint, folder / "model.safetensors",
                           {.weights_only = true});
  if (!job.is_pretrained) return job.sizes.write_config(folder / "config.json");
  for (const char* name :
       {"config.json", "generation_config.json", "merges.txt", "special_tokens_map.json",
        "tokenizer.json", "tokenizer_config.json", "vocab.json"}) {
    const fs::path source = fs::path(job.options.model) / name;
    if (exists(source)) copy_file(source, folder / name, fs::copy_options::overwrite_existing);
  }
}

}  // namespace gpt
