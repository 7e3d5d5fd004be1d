// Measures how long a training step waits for a checkpoint. In each round it times a blocking save,
// a save in the background and a plain copy of the same state, and it prints the medians.
//
//   rankwise run -n 2 -- bench_checkpoint FOLDER [MIB]
//
// The state has MIB mebibytes in all, 512 by default. It is sharded at first, and then replicated.

#include <fmt/format.h>

#include <chrono>
#include <rankwise/rankwise.hpp>
#include <rankwise/train.hpp>

#include "median.hpp"

namespace {

using namespace rankwise;

constexpr int kRounds = 7;
constexpr int kTensors = 64;

/// Returns the slowest rank's time for `work`.
double milliseconds_of(const ProcessGroup& world, const std::function<void()>& work) {
  world.barrier();
  const auto start = std::chrono::steady_clock::now();
  work();
  const auto time = std::chrono::steady_clock::now() - start;
  return max_across(world, std::chrono::duration<double, std::milli>(time).count());
}

void measure(const ProcessGroup& world, const std::filesystem::path& folder, std::int64_t mebibytes,
             bool sharded) {
  const std::int64_t share = (mebibytes << 18) / kTensors / world.size();
  const std::int64_t whole = share * world.size();
  const Tensor held = Tensor::full({kTensors, sharded ? share : whole}, 1.0F).to(world.device());
  const train::Part part{.whole = {whole}, .first = sharded ? share * world.rank() : 0};
  train::State state;
  int count = 0;
  for (const Tensor& row : held.unbind()) state.add(fmt::to_string(count++), row, part);
  const Tensor written = held.reshape({held.numel()}).slice(0, kTensors * share);
  const Tensor copy = Tensor::full(written.shape(), 0.0F);

  train::Checkpoints checkpoints(world, folder, {.keep = 1});
  std::int64_t step = checkpoints.load_latest({}).value_or(0);
  std::vector<double> blocking;
  std::vector<double> started;
  std::vector<double> copied;
  for (int round = 0; round < kRounds; ++round) {
    blocking.push_back(milliseconds_of(world, [&] { checkpoints.save(++step, state); }));
    started.push_back(milliseconds_of(world, [&] { checkpoints.start_save(++step, state); }));
    checkpoints.wait();
    copied.push_back(milliseconds_of(world, [&] { copy.copy_from(written); }));
  }
  if (world.rank() > 0) return;
  fmt::print(
      "{} MiB {} on {} ranks: save {:.0f} ms, start_save {:.0f} ms ({:.0f} ms the first "
      "time), a plain copy {:.0f} ms\n",
      mebibytes, sharded ? "sharded" : "replicated", world.size(), median(blocking),
      median(started), started.front(), median(copied));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::invalid_argument("usage: bench_checkpoint FOLDER [MIB]");
  const std::filesystem::path folder = argv[1];
  const std::int64_t mebibytes = argc > 2 ? std::stoi(argv[2]) : 512;
  // The benchmark prunes its checkpoints, so it keeps them apart from any others.
  run([&](ProcessGroup& world) {
    for (const bool sharded : {true, false})
      measure(world, folder / "bench_checkpoint", mebibytes, sharded);
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_checkpoint: %s\n", error.what());
  return 1;
}
