// A correct program, in which ThreadSanitizer must find no race although Rankwise was built without
// it. install_test.sh builds it. Relaxed atomics fix the order of the threads, because the
// sanitizer does not take them for synchronisation.

#include <atomic>
#include <thread>

#include "rankwise/rankwise.hpp"

namespace {

std::atomic<int> next_rank = 0;  // It counts the ranks of both worlds.

void await_rank(int number) {
  while (next_rank.load(std::memory_order_relaxed) < number) std::this_thread::yield();
}

void run_world(int first_rank) {
  await_rank(first_rank);
  rankwise::simulate(2, [&](rankwise::ProcessGroup& world) {
    await_rank(first_rank + world.rank());
    rankwise::CommHandle sum = world.iallreduce(rankwise::Tensor::zeros({4}));
    next_rank.fetch_add(1, std::memory_order_relaxed);
    rankwise::save_if_preempted(world, [] {});
    sum.wait();
  });
}

}  // namespace

int main() {
  const std::jthread first(run_world, 0);
  const std::jthread second(run_world, 2);
}
