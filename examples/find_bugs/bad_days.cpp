// These mistakes show only if the timing changes or a machine fails. docs/gallery.md quotes them.

#include <algorithm>
#include <stdexcept>

#include "gallery.hpp"

using namespace rankwise;
using namespace std::chrono_literals;

/// A sum in the order of arrival
///
/// A float sum depends on the order of its terms. Ranks of equal speed always arrive in the same
/// order, so it takes `explore`, with its random delays, to find this mistake.
void lucky_timing(bool fixed) {
  explore({}, [&](ProcessGroup& world) {
    const auto part_of = [](int rank) { return rank == 1 ? 1e8F : rank == 2 ? -1e8F : 1.0F; };
    if (world.rank() > 0) return world.send(Tensor::full({}, part_of(world.rank())), 0);

    const std::vector<Tensor> parts = Tensor::zeros({world.size()}).unbind();
    std::vector<CommHandle> arrivals(world.size());
    std::vector<int> missing;
    float expected = 0;
    for (int rank = 1; rank < world.size(); ++rank) {
      arrivals[rank] = world.irecv(parts[rank], rank);
      missing.push_back(rank);
      expected += part_of(rank);
    }
    float sum = 0;
    while (!missing.empty()) {
      const auto next = std::ranges::find_if(missing, [&](int r) { return arrivals[r].test(); });
      if (next == missing.end() || (fixed && next != missing.begin())) continue;
      sum += parts[*next].values<float>()[0];
      missing.erase(next);
    }
    if (sum != expected) throw std::logic_error("the sum depends on the timing");
  });
}

/// A checkpoint that is announced too soon
///
/// Rank 0 marks the checkpoint complete after saving its own shard. `explore` tries every crash.
void torn_checkpoint(bool fixed) {
  explore({.crashes = true}, [&](const Config& config) {
    std::vector<int> saved(config.world_size.value());  // These two stand for files.
    bool complete = false;
    try {
      simulate(config, [&](ProcessGroup& world) {
        const Tensor shard = Tensor::zeros({64});  // Each stage passes it on, and then saves it.
        if (world.rank() > 0) world.recv(shard, world.rank() - 1);
        if (world.rank() + 1 < world.size()) world.send(shard, world.rank() + 1);
        saved[world.rank()] = 1;
        if (fixed) world.barrier();
        if (world.rank() == 0) complete = true;
      });
    } catch (const PeerError&) {
      if (complete && std::ranges::count(saved, 0) > 0) {
        throw std::logic_error("a restart would load a checkpoint with a shard missing");
      }
    }
  });
}

/// A rank that is late for a good reason
///
/// Rank 1 waits for rank 2, whose disk is slow. The error blames the end of the chain.
void slow_loader(bool fixed) {
  Config config = Config::parse(R"({
    "world_size": 3, "timeout": "1min",
    "sim": {"faults": [{"kind": "slow_rank", "rank": 2, "factor": 20}]}
  })");
  if (fixed) config.timeout = 5min;
  simulate(config, [](ProcessGroup& world) {
    const Tensor batch = Tensor::zeros({32, 784});
    world.barrier();
    if (world.rank() == 2) world.elapse(10s);  // It loads the data.
    if (world.rank() < 2) world.recv(batch, world.rank() + 1);
    if (world.rank() > 0) world.send(batch, world.rank() - 1);
  });
}
