// Implements worker.hpp.

#include "worker.hpp"

#include <fmt/format.h>

#include <rankwise/rankwise.hpp>

#include "files.hpp"
#include "report.hpp"
#include "training.hpp"

namespace gpt {
namespace {

using rankwise::DType;
using rankwise::ProcessGroup;

Settings settings_of(const ProcessGroup& group, const Layout& layout, const Job& job) {
  const Options& options = job.options;
  if (options.seq % layout.mesh["cp"].size() != 0)
    throw std::runtime_error("the size of the axis \"cp\" must divide --seq");
  Settings settings{.device = device_for_host_code(group),
                    .dtype = options.dtype == "float32" ? DType::Float32 : DType::BFloat16,
                    .micro_batches = static_cast<int>(options.micro_batches),
                    .tree_order = options.tree_order == "on",
                    .zero = static_cast<int>(options.zero),
                    .chunks = static_cast<int>(options.chunks)};
  if (job.has_values && !job.is_pretrained)
    settings.initial = std::bind_front(initial_values, group, job.sizes.width);
  return settings;
}

}  // namespace

Worker::Worker(const ProcessGroup& group, const Axes& axes, const Job& job)
    : group_(group),
      job_(job),
      layout_(group, axes),
      settings_(settings_of(group, layout_, job)),
      model_(job.sizes, layout_, settings_),
      guard_(group, model_.replicas().parameters(), {.max_norm = 1}),
      optimizer_(model_.replicas().parameters(), {.learning_rate = job.options.learning_rate}),
      sampler_({.samples = std::ssize(job.tokens) - job.options.seq,
                .batch_size = job.options.batch,
                .seed = job.config.seed,
                .shuffle = job.options.shuffle == "on",
                .drop_last = true}),
      loader_(rankwise::Stream::create(settings_.device)) {}

rankwise::train::State Worker::state() {
  return model_.replicas().state().add(optimizer_.state()).add(sampler_.state());
}

void Worker::load_pretrained() { gpt::load_pretrained(group_, job_, model_.replicas().state()); }

void Worker::compute_gradients() {
  start_ = group_.now();
  loss_ = Tensor::zeros({1}, DType::Float64, settings_.device).named("loss");
  tokens_ = model_.compute_gradients([&](int micro_batch) {
    const rankwise::StreamScope scope(loader_);
    const auto starts = sampler_.current(micro_batch, settings_.micro_batches);
    return batch_of(job_.tokens, starts, job_.options.seq, layout_.mesh["cp"], loss_);
  });
  admitted_ = guard_.admit();
}

void Worker::update() {
  if (admitted_) optimizer_.step();
  sampler_.advance();
}

void Worker::finish_step() {
  rankwise::Stream::current(settings_.device).synchronize();
  step_time_ = group_.now() - start_;
}

void Worker::print_step(std::int64_t step) const {
  const double mean = sum_across(group_, loss_.to_vector<double>()[0]) /
                      static_cast<double>(tokens_ * layout_.mesh["tp"].size());
  if (group_.rank() != 0) return;
  print_line(fmt::format("step={}/{} loss={:.6f} norm={:.6f}", step, job_.options.steps, mean,
                         guard_.norm()));
}

// The prediction has the slowest rank's time for a step, and the largest rank's memory.
Result Worker::result() {
  Result result;
  if (settings_.device.kind == rankwise::Device::Kind::Virtual) {
    const double seconds = max_across(group_, std::chrono::duration<double>(step_time_).count());
    const auto bytes =
        static_cast<double>(max_across(group_, memory_use(settings_.device).peak_bytes));
    result.prediction = fmt::format("step_s={:.6f} memory_GiB={:.3f}", seconds, bytes / (1 << 30));
  }
  if (job_.has_values) result.weights = model_.gather_weights(group_);
  return result;
}

}  // namespace gpt
