#include "worlds.hpp"

#include <rankwise/primitive.hpp>

#include "rankwise/detail/unguarded_sim.hpp"

namespace rankwise::test {
namespace {

std::string& chosen_backend() {
  static std::string name = "sim";
  return name;
}

Primitives connect_sim_transfers(const Config& config) {
  Primitives ranks = sim::connect_unguarded(config);
  for (auto& rank : ranks) rank = with_collectives(std::move(rank));
  return ranks;
}

}  // namespace

Config world_of(const std::string& backend, int size) {
  Config config;
  config.backends["sim-transfers"] = connect_sim_transfers;
  config.backend = backend;
  config.world_size = size;
  config.timeout = std::chrono::minutes(2);
  return config;
}

Config world_of(int size) { return world_of(chosen_backend(), size); }
void choose_backend(std::string name) { chosen_backend() = std::move(name); }
bool simulated() { return chosen_backend().starts_with("sim"); }

}  // namespace rankwise::test
