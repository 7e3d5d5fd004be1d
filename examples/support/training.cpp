// Implements training.hpp.

#include "training.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "report.hpp"

void run_training(const rankwise::Config& config, const TrainingMain& rank_main) {
  if (config.elastic) return rankwise::run_elastic(config, rank_main);
  rankwise::run(config, [&](rankwise::ProcessGroup& world) { rank_main(world, std::nullopt); });
}

rankwise::Device device_for_host_code(const rankwise::ProcessGroup& world) {
  if (world.device().kind != rankwise::Device::Kind::Cuda) return world.device();
  if (world.rank() == 0)
    fmt::print(stderr, "The model's kernels are host code, so its tensors stay on the host.\n");
  return rankwise::Device::cpu();
}

std::unique_ptr<rankwise::train::Checkpoints> checkpoints_in(const rankwise::ProcessGroup& world,
                                                             const std::string& folder) {
  return folder.empty() ? nullptr : std::make_unique<rankwise::train::Checkpoints>(world, folder);
}

void report_start(const rankwise::ProcessGroup& world,
                  const std::optional<rankwise::Generation>& generation,
                  const rankwise::train::ElasticState& elastic, std::int64_t steps) {
  if (elastic.step() > steps) {
    throw std::runtime_error(fmt::format("the checkpoint is at step {}, past the {} steps in all",
                                         elastic.step(), steps));
  }
  if (world.rank() != 0) return;
  if (elastic.origin() == rankwise::train::ElasticState::Origin::Checkpoint)
    print_line(fmt::format("resumed_step={}", elastic.step()));
  if (!generation) return;
  print_line(fmt::format("generation={} members={} step={}", generation->number,
                         fmt::join(generation->members, ","), elastic.step()));
}
