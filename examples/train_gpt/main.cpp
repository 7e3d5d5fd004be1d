// Trains GPT-2, with any mix of the kinds of parallelism that layout.hpp lists. The weights come
// out the same, bit for bit, on every backend and for any number of data-parallel ranks. A virtual
// GPU gives the same weights, and predicts time and memory. The device "meta" only predicts them.

#include <fmt/format.h>

#include <cmath>
#include <rankwise/rankwise.hpp>
#include <rankwise/train.hpp>

#include "files.hpp"
#include "model.hpp"
#include "report.hpp"
#include "results.hpp"
#include "training.hpp"

namespace {

using namespace rankwise;
using gpt::Job;
using gpt::Options;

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
  std::optional<std::int64_t> resumed;
  if (!options.checkpoint.empty()) {
    state.add(require_same_sizes(checkpoints.emplace(world, options.checkpoint), job));
    resumed = resume(world, *checkpoints, state, options.steps);
  }
  if (!resumed && job.is_pretrained) load_pretrained(world, job, model.replicas().state());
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
  if (!options.export_folder.empty()) export_model(job);
  if (!options.logits.empty()) write_logits(trained, job.tokens, options.seq, options.logits);
  if (job.sizes.vocabulary == gpt::kBytes) {
    const auto middle = job.tokens.begin() + (std::ssize(job.tokens) - options.seq) / 2;
    print_line("sample=" + sample(trained, {middle, middle + options.seq}));
  }
  print_line("weights=" + hash_of(trained));
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  Flags flags("Trains GPT-2. The config's mesh may have the axes dp, fsdp, pp, tp, cp and ep.");
  add_flags(flags, options);
  return flags.run(argc, argv, [&] {
    const Job job = prepare(options);
    gpt::Trained trained{job.sizes};
    run(job.config, [&](ProcessGroup& world) {
      auto weights = train_rank(world, job);
      if (world.rank() == 0) trained.weights = std::move(weights);
    });
    if (!trained.weights.empty()) finish(job, trained);
  });
}
