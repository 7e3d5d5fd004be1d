// Implements connect(), which picks a backend by its name. A backend that the user registered is
// wrapped to add symmetric memory and the staging of GPU tensors. If its ranks are threads, it also
// gets the deadlock detector. If they are processes, their configs are compared.

#include "rankwise/detail/connect.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <system_error>

#include "close_at_exit.hpp"
#include "rankwise/detail/backend/compare_configs.hpp"
#include "rankwise/detail/backend/staging.hpp"
#include "rankwise/detail/config/played_ranks.hpp"
#include "rankwise/detail/diagnosis/deadlock_detector.hpp"
#include "rankwise/detail/membership_file.hpp"
#include "rankwise/detail/nccl.hpp"
#include "rankwise/detail/operation/window.hpp"
#include "rankwise/detail/sim.hpp"
#include "rankwise/detail/tcp.hpp"
#include "rankwise/detail/threads.hpp"

namespace rankwise::detail {
namespace {

Backend find_backend(const Config& config) {
  if (config.backend == "nccl") return nccl::connect;
  // A missing GPU throws here, before any peer waits for this rank.
  place(config, config.rank.value_or(0));
  if (config.backend == "sim") return sim::connect;
  if (config.backend == "tcp") return tcp::connect;
  return config.backends.at(config.backend);
}

Primitives connect_primitives(const Config& config) {
  const Backend backend = find_backend(config);
  try {
    return backend(config);
  } catch (const std::system_error& error) {  // For example, no more threads can start.
    throw BackendError(
        fmt::format("the backend \"{}\" cannot start: {}", config.backend, error.what()));
  }
}

}  // namespace

Ranks connect(const Config& config) {
  if (config.rank && !config.generation) tcp::MembershipFile().write_fixed();
  const PlayedRanks played(config);
  if (config.backend == "sim") require_threads(played.count());
  const std::shared_ptr<TraceSinks> sinks = open_trace_sinks(config);
  Primitives primitives = connect_primitives(config);
  const auto world_ranks = std::make_shared<std::vector<int>>(config.world_size.value_or(1));
  std::iota(world_ranks->begin(), world_ranks->end(), 0);

  const std::size_t expected = config.rank ? 1 : played.count();
  if (primitives.size() != expected || std::ranges::any_of(primitives, std::logical_not())) {
    throw BackendError(
        fmt::format("the backend \"{}\" must return {} primitives, none of them null",
                    config.backend, expected));
  }
  const auto detector = std::make_shared<DeadlockDetector>();
  Ranks ranks;
  for (auto& primitive : primitives) {
    const int rank = config.rank.value_or(played.list()[ranks.size()]);
    if (config.backends.contains(config.backend)) {
      if (config.rank && config.world_size > 1) compare_configs(*primitive, config);
      primitive = with_windows(std::move(primitive));
      if (!config.rank) primitive = detector->watch(std::move(primitive));
      primitive = with_staging(std::move(primitive), Device::cpu());
    }
    ranks.push_back(std::make_shared<Rank>(std::move(primitive), config, rank, world_ranks, sinks));
    if (config.rank && ranks.back()->has_real_backend()) {
      close_at_exit(ranks.back());
    } else if (primitives.size() == 1) {
      finish_at_exit(ranks.back());
    }
  }
  return ranks;
}

}  // namespace rankwise::detail
