// Implements training.hpp.

#include "training.hpp"

#include <fmt/format.h>

#include "report.hpp"

rankwise::Device device_for_host_code(const rankwise::ProcessGroup& world) {
  if (world.device().kind != rankwise::Device::Kind::Cuda) return world.device();
  if (world.rank() == 0)
    fmt::print(stderr, "The model's kernels are host code, so its tensors stay on the host.\n");
  return rankwise::Device::cpu();
}

std::optional<std::int64_t> resume(const rankwise::ProcessGroup& world,
                                   rankwise::train::Checkpoints& checkpoints,
                                   const rankwise::train::State& state, std::int64_t steps) {
  const std::optional<std::int64_t> done = checkpoints.load_latest(state);
  if (done > steps) {
    throw std::runtime_error(
        fmt::format("the checkpoint is at step {}, past the {} steps in all", *done, steps));
  }
  if (done && world.rank() == 0) print_line(fmt::format("resumed_step={}", *done));
  return done;
}
