// Trains GPT-2, with any mix of the kinds of parallelism that layout.hpp lists. The weights come
// out the same, bit for bit, on every backend and for any number of data-parallel ranks. A virtual
// GPU gives the same weights, and predicts time and memory. The device "meta" only predicts them.

#include <fmt/format.h>

#include <cmath>
#include <filesystem>
#include <rankwise/rankwise.hpp>
#include <rankwise/train.hpp>

#include "flags.hpp"
#include "model.hpp"
#include "report.hpp"
#include "results.hpp"
#include "training.hpp"

namespace {

using namespace rankwise;
namespace fs = std::filesystem;

struct Options {
  std::string config;
  std::string model = "tiny";
  std::string text = "/usr/share/common-licenses/GPL-3";
  std::string tokens;
  std::int64_t steps = -1;  // A negative number stands for a flag that was not given.
  std::int64_t seq = -1;
  double learning_rate = -1;
  std::int64_t batch = 16;
  std::int64_t micro_batches = 8;
  std::int64_t chunks = 1;
  std::int64_t zero = 3;
  std::int64_t experts = -1;
  std::string dtype = "float32";
  std::string tree_order = "on";
  std::string shuffle = "on";
  std::int64_t log_every = 50;
  std::string checkpoint;
  std::int64_t checkpoint_every = 100;
  std::string export_folder;
  std::string logits;
};

/// What all ranks share.
struct Job {
  Options options;
  Config config;
  gpt::Sizes sizes;
  bool has_values = config.device != "meta";
  bool is_pretrained = has_values && fs::is_directory(options.model);
  gpt::Tokens tokens;
};

Job prepare(const Options& given) {
  Job job{given, given.config.empty() ? Config::from_environment() : Config::load(given.config),
          gpt::Sizes::of(given.model)};
  Options& options = job.options;
  if (options.steps < 0) options.steps = job.has_values ? 700 : 3;
  if (options.seq < 0) options.seq = job.sizes.positions;
  if (options.learning_rate < 0) options.learning_rate = options.model == "tiny" ? 2e-3 : 1e-4;
  const bool has_ep = std::ranges::count(job.config.mesh, "ep", &Mesh::Axis::name) > 0;
  job.sizes.experts = options.experts > 0 ? options.experts : has_ep ? 4 : 0;

  if (options.seq > job.sizes.positions)
    throw std::runtime_error(fmt::format("the model has only {} positions", job.sizes.positions));
  if (job.sizes.experts > 0 && !options.export_folder.empty())
    throw std::runtime_error("Transformers' GPT-2 has no experts, so --export needs a dense model");
  if (job.is_pretrained && options.tokens.empty() && job.sizes.vocabulary != gpt::kBytes)
    throw std::runtime_error("this model's tokens are not bytes, so give its ids with --tokens");
  const std::int64_t needed = options.seq + options.batch;
  job.tokens = !job.has_values          ? gpt::Tokens(needed)
               : options.tokens.empty() ? gpt::read_tokens(options.text, 1, job.sizes.vocabulary)
                                        : gpt::read_tokens(options.tokens, 2, job.sizes.vocabulary);
  if (std::ssize(job.tokens) < needed) {
    throw std::runtime_error(
        fmt::format("the data has {} tokens, but a batch needs {}", job.tokens.size(), needed));
  }
  return job;
}

/// Returns a weight's first values, which depend only on its name and on the config's seed.
Tensor initial_values(const ProcessGroup& world, std::int64_t width, const gpt::Weight& weight) {
  if (weight.name.ends_with(".bias")) return Tensor::zeros(weight.whole);
  Tensor values = Tensor::full(weight.whole, 1.0F);
  if (weight.whole.size() == 1) return values;  // It is a norm's.
  Random random = keyed_random(world, weight.name);
  const double deviation = 0.02 * std::sqrt(768.0 / static_cast<double>(width));
  for (float& x : values.values<float>()) x = static_cast<float>(deviation * random.normal());
  return values;
}

gpt::Settings settings_of(const ProcessGroup& world, const Job& job) {
  const Options& options = job.options;
  gpt::Settings settings{.device = device_for_host_code(world),
                         .dtype = options.dtype == "float32" ? DType::Float32 : DType::BFloat16,
                         .micro_batches = static_cast<int>(options.micro_batches),
                         .tree_order = options.tree_order == "on",
                         .zero = static_cast<int>(options.zero),
                         .chunks = static_cast<int>(options.chunks)};
  if (job.has_values && !job.is_pretrained)
    settings.initial = std::bind_front(initial_values, world, job.sizes.width);
  return settings;
}

/// Some of Hugging Face's files have a prefix on every name.
void load_pretrained(const ProcessGroup& world, const std::string& folder,
                     const train::State& state) {
  const bool prefixed =
      std::ranges::count(train::safetensors_names(folder), "transformer.wte.weight") > 0;
  train::load_safetensors(world, folder, train::State().add(state, prefixed ? "transformer." : ""));
}

/// Prints the slowest rank's time for a step, and the largest rank's memory.
void print_prediction(const ProcessGroup& world, std::chrono::nanoseconds step) {
  const double seconds = max_across(world, std::chrono::duration<double>(step).count());
  const auto bytes = static_cast<double>(max_across(world, memory_use(world.device()).peak_bytes));
  if (world.rank() == 0)
    print_line(fmt::format("step_s={:.6f} memory_GiB={:.3f}", seconds, bytes / (1 << 30)));
}

/// What each rank runs. Rank 0 returns the weights.
std::map<std::string, Tensor> train_rank(const ProcessGroup& world, const Job& job) {
  const Options& options = job.options;
  const gpt::Layout layout(world, job.config.mesh);
  if (options.seq % layout.mesh["cp"].size() != 0)
    throw std::runtime_error("the size of the axis \"cp\" must divide --seq");
  const gpt::Settings settings = settings_of(world, job);
  gpt::Model model(job.sizes, layout, settings);
  train::GradientGuard guard(world, model.replicas().parameters(), {.max_norm = 1});
  train::AdamW optimizer(model.replicas().parameters(), {.learning_rate = options.learning_rate});
  train::Sampler sampler({.samples = std::ssize(job.tokens) - options.seq,
                          .batch_size = options.batch,
                          .seed = job.config.seed,
                          .shuffle = options.shuffle == "on",
                          .drop_last = true});

  train::State state = model.replicas().state();
  state.add(optimizer.state()).add(sampler.state());
  std::optional<train::Checkpoints> checkpoints;
  if (!options.checkpoint.empty()) checkpoints.emplace(world, options.checkpoint);
  const std::optional<std::int64_t> resumed =
      checkpoints ? resume(world, *checkpoints, state, options.steps) : std::nullopt;
  if (!resumed && job.is_pretrained)
    load_pretrained(world, options.model, model.replicas().state());
  if (!resumed && checkpoints) checkpoints->start_save(0, state);

  // A copy to the GPU waits for the current stream, so batches have a stream of their own.
  const Stream loader = Stream::create(settings.device);
  std::chrono::nanoseconds step_time{};
  for (std::int64_t step = resumed.value_or(0) + 1; step <= options.steps; ++step) {
    const std::chrono::nanoseconds start = world.now();
    const Tensor loss = Tensor::zeros({1}, DType::Float64, settings.device).named("loss");
    const std::int64_t tokens = model.compute_gradients([&](int micro_batch) {
      const StreamScope scope(loader);
      const auto starts = sampler.current(micro_batch, settings.micro_batches);
      return gpt::batch_of(job.tokens, starts, options.seq, layout.mesh["cp"], loss);
    });
    if (guard.admit()) optimizer.step();
    sampler.advance();
    Stream::current(settings.device).synchronize();
    step_time = world.now() - start;

    const bool is_last = step == options.steps;
    if (checkpoints && (step % options.checkpoint_every == 0 || is_last))
      checkpoints->start_save(step, state);
    if (!job.has_values || (step % options.log_every != 0 && !is_last)) continue;
    const double mean = sum_across(world, loss.to_vector<double>()[0]) /
                        static_cast<double>(tokens * layout.mesh["tp"].size());
    if (world.rank() == 0)
      print_line(fmt::format("step={}/{} loss={:.6f} norm={:.6f}", step, options.steps, mean,
                             guard.norm()));
  }
  if (checkpoints) checkpoints->wait();
  if (settings.device.kind == Device::Kind::Virtual) print_prediction(world, step_time);
  return job.has_values ? model.gather_weights(world) : std::map<std::string, Tensor>();
}

void finish(const Job& job, const gpt::Trained& trained) {
  const Options& options = job.options;
  if (const fs::path folder = options.export_folder; !folder.empty()) {
    fs::create_directories(folder);
    train::export_checkpoint(options.checkpoint, folder / "model.safetensors",
                             {.weights_only = true});
    job.sizes.write_config(folder / "config.json");
  }
  if (!options.logits.empty()) write_logits(trained, job.tokens, options.seq, options.logits);
  if (job.sizes.vocabulary == gpt::kBytes) {
    const auto middle = job.tokens.begin() + (std::ssize(job.tokens) - options.seq) / 2;
    print_line("sample=" + sample(trained, {middle, middle + options.seq}));
  }
  print_line("weights=" + hash_of(trained));
}

}  // namespace

int main(int argc, char** argv) {
  Options o;
  Flags flags("Trains GPT-2. The config's mesh may have the axes dp, fsdp, pp, tp, cp and ep.");
  flags.add("--config", o.config, "The world's JSON file (default: $RANKWISE_CONFIG)");
  flags.add("--model", o.model,
            "tiny, gpt2, gpt2-xl, gpt3-175b or a config.json; or a Hugging Face folder to load");
  flags.add("--data", o.text, "A text file, whose bytes are the tokens");
  flags.add("--tokens", o.tokens, "A file of 16-bit token ids, in place of the text");
  flags.add("--steps", o.steps, "Stop after this many steps in all (default: 700, under meta 3)",
            0);
  flags.add("--seq", o.seq, "The tokens in a sequence (default: the model's positions)", 1);
  flags.add("--batch", o.batch, "The sequences in a step, over all ranks", 1, 1 << 24);
  flags.add("--micro-batches", o.micro_batches, "The parts of a step, over all ranks", 1, 1 << 24);
  flags.add("--learning-rate", o.learning_rate, "AdamW's (default: 2e-3 for tiny, or else 1e-4)");
  flags.add("--dtype", o.dtype, "The type of weights and activations", {"float32", "bfloat16"});
  flags.add("--zero", o.zero, "The stage of ZeRO along fsdp", 1, 3);
  flags.add("--chunks", o.chunks, "The interleaved chunks on each stage of pp", 1, 1 << 10);
  flags.add("--experts", o.experts, "The experts in each MLP (default: 4 if there is ep)", 1,
            1 << 10);
  flags.add("--tree-order", o.tree_order, "The same bits for any dp", {"on", "off"});
  flags.add("--shuffle", o.shuffle, "If off, sequences begin at token 0, 1, 2, ...", {"on", "off"});
  flags.add("--log-every", o.log_every, "Steps between two lines of progress", 1);
  flags.add("--checkpoint", o.checkpoint, "Save to this folder, and resume from it");
  flags.add("--checkpoint-every", o.checkpoint_every, "Steps between two saves", 1);
  flags.add("--export", o.export_folder, "Write the model to this folder, for Transformers");
  flags.add("--logits", o.logits, "Write the first sequence's final logits to this file");
  flags.needs("--checkpoint-every", "--checkpoint");
  flags.needs("--export", "--checkpoint");

  return flags.run(argc, argv, [&] {
    const Job job = prepare(o);
    gpt::Trained trained{job.sizes};
    run(job.config, [&](ProcessGroup& world) {
      auto weights = train_rank(world, job);
      if (world.rank() == 0) trained.weights = std::move(weights);
    });
    if (!trained.weights.empty()) finish(job, trained);
  });
}
