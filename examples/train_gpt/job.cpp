// Implements job.hpp.

#include "job.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>

namespace gpt {
namespace {

namespace fs = std::filesystem;
using rankwise::Config;
using rankwise::Mesh;

void prepare_outputs(const Job& job) {
  const Options& options = job.options;
  if (!job.has_values && !(options.logits.empty() && options.checkpoint.empty()))
    throw std::runtime_error("the device \"meta\" has no values for --logits or --checkpoint");
  if (!options.logits.empty() && !std::ofstream(options.logits, std::ios::app))
    throw std::runtime_error(options.logits + ": it cannot be written");
  if (options.export_folder.empty()) return;
  if (job.sizes.experts > 0)
    throw std::runtime_error("Transformers' GPT-2 has no experts, so --export needs a dense model");
  fs::create_directories(options.export_folder);
  if (job.is_pretrained && fs::equivalent(options.export_folder, options.model))
    throw std::runtime_error("--export would overwrite the folder of --model; name another");
}

}  // namespace

void add_flags(Flags& flags, Options& options) {
  flags.add("--config", options.config, "The world's JSON file (default: $RANKWISE_CONFIG)");
  flags.add("--model", options.model,
            "tiny, gpt2, gpt2-xl, gpt3-175b or a config.json; or a Hugging Face folder to load");
  flags.add("--data", options.text, "A text file, whose bytes are the tokens");
  flags.add("--tokens", options.tokens, "A file of 16-bit token ids, in place of the text");
  flags.add("--steps", options.steps,
            "Stop after this many steps in all (default: 700, under meta 3)", 0);
  flags.add("--seq", options.seq, "The tokens in a sequence (default: the model's positions)", 1);
  flags.add("--batch", options.batch, "The sequences in a step, over all ranks", 1, 1 << 24);
  flags.add("--micro-batches", options.micro_batches, "The parts of a step, over all ranks", 1,
            1 << 24);
  flags.add("--learning-rate", options.learning_rate,
            "AdamW's (default: 2e-3 for tiny, or else 1e-4)");
  flags.add("--dtype", options.dtype, "The type of weights and activations",
            {"float32", "bfloat16"});
  flags.add("--zero", options.zero, "The stage of ZeRO along fsdp", 1, 3);
  flags.add("--chunks", options.chunks, "The interleaved chunks on each stage of pp", 1, 1 << 10);
  flags.add("--experts", options.experts, "The experts in each MLP (default: 4 if there is ep)", 1,
            1 << 10);
  flags.add("--tree-order", options.tree_order, "The same bits for any dp", {"on", "off"});
  flags.add("--shuffle", options.shuffle, "If off, sequences begin at token 0, 1, 2, ...",
            {"on", "off"});
  flags.add("--log-every", options.log_every, "Steps between two lines of progress", 1);
  flags.add("--checkpoint", options.checkpoint, "Save to this folder, and resume from it");
  flags.add("--checkpoint-every", options.checkpoint_every, "Steps between two saves", 1);
  flags.add("--export", options.export_folder, "Write the model to this folder, for Transformers");
  flags.add("--logits", options.logits, "Write the first sequence's final logits to this file");
  flags.needs("--checkpoint-every", "--checkpoint");
  flags.needs("--export", "--checkpoint");
}

Job prepare(const Options& given) {
  Job job{given, given.config.empty() ? Config::from_environment() : Config::load(given.config),
          Sizes::of(given.model)};
  Options& options = job.options;
  if (options.steps < 0) options.steps = job.has_values ? 700 : 3;
  if (options.seq < 0) options.seq = job.sizes.positions;
  if (options.learning_rate < 0) options.learning_rate = options.model == "tiny" ? 2e-3 : 1e-4;
  const bool has_ep = std::ranges::count(job.config.mesh, "ep", &Mesh::Axis::name) > 0;
  job.sizes.experts = options.experts > 0 ? options.experts : has_ep ? 4 : 0;

  if (options.seq > job.sizes.positions)
    throw std::runtime_error(fmt::format("the model has only {} positions", job.sizes.positions));
  if (job.sizes.experts > 0 && job.is_pretrained)
    throw std::runtime_error("Transformers' GPT-2 has no experts, so give only its config.json");
  if (job.is_pretrained && options.tokens.empty() && job.sizes.vocabulary != kBytes)
    throw std::runtime_error("this model's tokens are not bytes, so give its ids with --tokens");
  prepare_outputs(job);
  const std::int64_t needed = options.seq + options.batch;
  job.tokens = !job.has_values          ? Tokens(needed)
               : options.tokens.empty() ? read_tokens(options.text, 1, job.sizes.vocabulary)
                                        : read_tokens(options.tokens, 2, job.sizes.vocabulary);
  if (std::ssize(job.tokens) < needed) {
    throw std::runtime_error(
        fmt::format("the data has {} tokens, but a batch needs {}", job.tokens.size(), needed));
  }
  return job;
}

}  // namespace gpt
