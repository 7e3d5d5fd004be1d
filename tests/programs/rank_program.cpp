// A rank program for the tests of real processes.
//
//   rank_program sum             prints "rank R of N: SUM"
//   rank_program throw RANK      that rank throws, and the others print their error
//   rank_program kill RANK       that rank is killed amid large transfers, likewise

#include <csignal>
#include <cstdio>
#include <rankwise/rankwise.hpp>
#include <string>

using namespace rankwise;

namespace {

void sum(const ProcessGroup& world) {
  int total = world.rank() + 1;
  world.allreduce(Tensor::wrap(std::span(&total, 1)));
  std::printf("rank %d of %d: %d\n", world.rank(), world.size(), total);
}

void fail(const ProcessGroup& world, const std::string& how, int culprit) {
  world.barrier();
  std::vector<CommHandle> handles(3);
  for (CommHandle& handle : handles) handle = world.iallreduce(Tensor::zeros({4'000'000}));
  if (world.rank() == culprit && how == "kill") std::raise(SIGKILL);
  handles.clear();
  if (world.rank() == culprit) throw std::logic_error("out of ideas");
  world.barrier();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run([&](ProcessGroup& world) {
      argc == 3 ? fail(world, argv[1], std::stoi(argv[2])) : sum(world);
    });
    return 0;
  } catch (const PeerError& error) {
    std::printf("PeerError: %s\n", error.what());
  } catch (const std::exception& error) {
    std::printf("error: %s\n", error.what());
  }
  return 1;
}
