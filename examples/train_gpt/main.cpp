// Trains GPT-2, with any mix of the kinds of parallelism that layout.hpp lists. The weights come
// out the same, bit for bit, on every backend and for any number of data-parallel ranks. That also
// holds if ranks are lost or join under a config with "elastic". A virtual GPU gives the same
// weights, and predicts time and memory. The device "meta" only predicts them.

#include <fmt/format.h>

#include <rankwise/rankwise.hpp>
#include <rankwise/train.hpp>

#include "files.hpp"
#include "report.hpp"
#include "results.hpp"
#include "training.hpp"
#include "worker.hpp"

namespace {

using namespace rankwise;
using gpt::Job;
using gpt::Options;

/// An elastic job fits its mesh to the world, and leaves the surplus ranks without a worker.
void make_worker(std::optional<gpt::Worker>& worker, const ProcessGroup& world, bool is_elastic,
                 const Job& job) {
  if (!is_elastic) {
    worker.emplace(world, job.config.mesh, job);
    return;
  }
  const gpt::Axes axes = gpt::fitted(job.config.mesh, world.size(), job.options.micro_batches);
  if (const auto group = train::without_spares(world, gpt::ranks_of(axes)))
    worker.emplace(*group, axes, job);
}

/// What each rank runs, once in each generation. Rank 0 returns the result.
gpt::Result train_rank(const ProcessGroup& world, const std::optional<Generation>& generation,
                       const Job& job) {
  using Origin = train::ElasticState::Origin;
  const Options& options = job.options;
  std::optional<gpt::Worker> worker;  // A spare has none.
  make_worker(worker, world, generation.has_value(), job);

  train::State state = worker ? worker->state() : train::State();
  const auto checkpoints = checkpoints_in(world, options.checkpoint);
  if (checkpoints) state.add(require_same_sizes(*checkpoints, job));
  train::ElasticState elastic(world, state, checkpoints.get());
  report_start(world, generation, elastic, options.steps);
  const auto is_due = [&](std::int64_t every) {
    return elastic.step() % every == 0 || elastic.step() == options.steps;
  };
  const auto save_if_due = [&] {
    if (checkpoints && is_due(options.checkpoint_every))
      checkpoints->start_save(elastic.step(), state);
  };
  if (elastic.origin() == Origin::Start && job.is_pretrained && worker) worker->load_pretrained();
  // It saves step 0, and again a step whose save the loss of a rank may have cut short.
  if (elastic.origin() != Origin::Checkpoint) save_if_due();

  while (elastic.step() < options.steps) {
    if (checkpoints) checkpoints->save_if_preempted(elastic.step(), state);
    admit_newcomers(world);
    if (worker) worker->compute_gradients();
    elastic.commit([&] {
      if (worker) worker->update();
    });
    if (worker) worker->finish_step();
    save_if_due();
    if (worker && job.has_values && is_due(options.log_every)) worker->print_step(elastic.step());
  }
  if (checkpoints) checkpoints->wait();
  return worker ? worker->result() : gpt::Result();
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
    if (!options.checkpoint.empty()) watch_for_preemption();
    const Job job = prepare(options);
    gpt::Result result;
    run_training(job.config, [&](const ProcessGroup& world, const auto& generation) {
      gpt::Result own = train_rank(world, generation, job);
      if (world.rank() == 0) result = std::move(own);
    });
    if (!result.prediction.empty()) print_line(result.prediction);
    if (!result.weights.empty()) finish(job, {job.sizes, std::move(result.weights)});
  });
}
