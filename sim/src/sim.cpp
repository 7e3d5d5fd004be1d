// Assembles a simulated world from its ranks.

#include "rankwise/detail/sim.hpp"

#include "assembly.hpp"
#include "gpu/with_streams.hpp"
#include "rankwise/detail/backend/staging.hpp"
#include "scheduler/simulated_rank.hpp"

namespace rankwise::sim {
namespace {

std::unique_ptr<SimulatedRank> make_rank(const std::shared_ptr<World>& world, const Config& config,
                                         int rank) {
  return std::make_unique<SimulatedRank>(world, rank, Jitter(config.sim.jitter, config.seed, rank));
}

}  // namespace

Primitives connect_unguarded(const Config& config) {
  const auto world = std::make_shared<World>(config);
  Primitives ranks;
  for (const int rank : world->played().list()) ranks.push_back(make_rank(world, config, rank));
  return ranks;
}

std::unique_ptr<CommunicationPrimitive> assemble_rank(const std::shared_ptr<World>& world,
                                                      const Config& config, int rank,
                                                      std::shared_ptr<VirtualGpu> gpu) {
  std::unique_ptr<SimulatedRank> simulated = make_rank(world, config, rank);
  SimulatedRank& host = *simulated;
  // Each rank gets a poison of its own. Otherwise, values that were read too early would pass a
  // comparison between ranks. A bool has no invalid value, so neighbouring ranks and consecutive
  // seeds alternate between true and false.
  auto guarded = with_race_guard(detail::with_staging(std::move(simulated), Device::cpu()),
                                 world->rank_state(rank).originals, config.seed + rank);
  return with_streams(std::move(guarded), host, rank, std::move(gpu));
}

Primitives connect(const Config& config) {
  const auto world = std::make_shared<World>(config);
  const auto gpu_options = std::make_shared<const GpuOptions>(gpu_options_of(config));
  Primitives ranks;
  for (const int rank : world->played().list())
    ranks.push_back(
        assemble_rank(world, config, rank, std::make_shared<VirtualGpu>(rank, gpu_options)));
  return ranks;
}

}  // namespace rankwise::sim
