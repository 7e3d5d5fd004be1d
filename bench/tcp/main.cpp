// Compares the TCP backend with its peers, within the same processes. The script bench/tcp.sh
// builds this program and runs it, with the matching transport of Open MPI:
//
//   mpirun ... bench_tcp shm|sockets FOLDER [OP...]
//
// It checks each algorithm's result, and then times the libraries as timing.hpp says. It prints the
// rows of a Markdown table. A cell holds each peer's time over ours, and then our time.

#include <fmt/format.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <rankwise/tensor.hpp>

#include "check.hpp"
#include "library.hpp"
#include "rankwise/detail/enum_names.hpp"
#include "timing.hpp"

namespace bench_tcp {
namespace {

/// The ops in the order in which they are measured and printed.
constexpr auto kOps = std::to_array<rankwise::detail::EnumName<Op>>({
    {Op::Allreduce, "allreduce"},
    {Op::Reduce, "reduce"},
    {Op::Broadcast, "broadcast"},
    {Op::Allgather, "allgather"},
    {Op::ReduceScatter, "reduce_scatter"},
    {Op::Gather, "gather"},
    {Op::Scatter, "scatter"},
    {Op::Alltoall, "alltoall"},
    {Op::Barrier, "barrier"},
});

/// The sizes of the whole tensor, in bytes.
constexpr auto kSizes = std::to_array<std::size_t>({8, 64 << 10, 1 << 20, 16 << 20, 128 << 20});

/// In larger worlds, Gloo and the largest size take too long.
constexpr int kMaxRanksForAll = 4;

struct NamedLibrary {
  std::string_view name;
  std::unique_ptr<Library> library;
};

/// Returns whether the op cuts its tensor into one piece for each rank.
bool is_partitioned(Op op) {
  return op == Op::Allgather || op == Op::ReduceScatter || op == Op::Gather || op == Op::Scatter ||
         op == Op::Alltoall;
}

bool is_measured(Op op, std::size_t bytes, World world) {
  if (op == Op::Barrier) return bytes == kSizes.front();
  return bytes < kSizes.back() || (op == Op::Allreduce && world.size <= kMaxRanksForAll);
}

/// Returns the memory for Buffers. A piece has at least one element, even if that exceeds `bytes`.
std::array<rankwise::Tensor, 3> allocate(Op op, std::size_t bytes, World world) {
  const std::size_t count = bytes / sizeof(float);
  const std::size_t each = is_partitioned(op) ? std::max<std::size_t>(count / world.size, 1) : 0;
  const std::size_t all = is_partitioned(op) ? each * world.size : count;
  return {rankwise::Tensor::zeros({all}), rankwise::Tensor::zeros({all}),
          rankwise::Tensor::zeros({each})};
}

std::string format_figure(double value) {
  const int decimals = (value < 100) + (value < 10) + (value < 0.1);
  return fmt::format("{:.{}f}", value, decimals);
}

/// Returns the libraries' checked algorithms. It stops at the first library that has none, which
/// can only be Gloo, the last.
std::vector<Candidate> prepare_all(std::span<const NamedLibrary> libraries, Op op,
                                   const Buffers& buffers, World world) {
  std::vector<Candidate> candidates;
  for (const auto& [name, library] : libraries) {
    std::vector<Call> algorithms = library->prepare(op, buffers);
    if (algorithms.empty()) break;
    for (const Call& call : algorithms) {
      if (!gives_right_result(call, op, world, buffers)) {
        throw std::runtime_error(fmt::format("{}'s {} of {} bytes gave a wrong result on rank {}",
                                             name, find_name(kOps, op).value(),
                                             buffers.whole.size_bytes(), world.rank));
      }
    }
    candidates.push_back({std::move(algorithms), library->prepare(Op::Barrier, {}).front()});
  }
  // The timed calls sum these buffers in place again and again. Sums of zeros stay finite.
  std::ranges::fill(buffers.whole, 0.0F);
  std::ranges::fill(buffers.other, 0.0F);
  return candidates;
}

/// Returns a cell such as "1.14; 5.70 (31.2 µs)". A peer that did not run has a dash.
std::string format_cell(std::span<const Result> results, std::size_t libraries) {
  std::vector<std::string> ratios(libraries - 1, "-");
  for (std::size_t i = 1; i < results.size(); ++i) ratios[i - 1] = format_figure(results[i].ratio);
  return fmt::format("{} ({} µs)", fmt::join(ratios, "; "),
                     format_figure(results.front().seconds * 1e6));
}

/// Measures an op at all sizes, and prints its row. An allreduce has a row for each way of timing.
void compare(std::span<const NamedLibrary> libraries, Op op, World world) {
  const std::string_view name = find_name(kOps, op).value();
  std::vector<std::pair<Timing, std::string>> rows;
  rows.emplace_back(Timing::Alone, fmt::format("| `{}` | {} |", name, world.size));
  if (op == Op::Allreduce)
    rows.emplace_back(Timing::BackToBack,
                      fmt::format("| `{}`, back to back | {} |", name, world.size));
  for (const std::size_t bytes : kSizes) {
    if (!is_measured(op, bytes, world)) {
      for (auto& [timing, row] : rows) row += " |";
      continue;
    }
    const auto [whole, other, part] = allocate(op, bytes, world);
    const Buffers buffers{whole.values<float>(), other.values<float>(), part.values<float>()};
    const std::vector<Candidate> candidates = prepare_all(libraries, op, buffers, world);
    for (auto& [timing, row] : rows)
      row += fmt::format(" {} |", format_cell(time_in_turns(candidates, timing), libraries.size()));
  }
  if (world.rank != 0) return;
  for (const auto& [timing, row] : rows) fmt::print("{}\n", row);
  std::fflush(stdout);
}

void compare_all(bool shared_memory, const std::string& folder, std::span<char*> chosen) {
  for (const std::string_view name : chosen) {
    if (std::ranges::count(kOps, name, &rankwise::detail::EnumName<Op>::name) == 0)
      throw std::runtime_error(fmt::format("there is no op \"{}\"", name));
  }
  World world;
  MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world.size);
  std::vector<NamedLibrary> libraries;
  libraries.push_back({"Rankwise", make_rankwise(shared_memory)});
  libraries.push_back({"Open MPI", make_mpi()});
  const bool with_gloo = !shared_memory && world.size <= kMaxRanksForAll;
  if (with_gloo) libraries.push_back({"Gloo", make_gloo(world.rank, world.size, folder)});
  if (world.rank == 0) {
    fmt::print(
        "| Speed-up over Open MPI{} (our time) | Ranks | 8 B | 64 KiB | 1 MiB | 16 MiB | 128 MiB "
        "|\n"
        "|---|---|---|---|---|---|---|\n",
        with_gloo ? "; Gloo" : "");
  }
  for (const auto& [op, name] : kOps) {
    if (chosen.empty() || std::ranges::count(chosen, name) > 0) compare(libraries, op, world);
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace bench_tcp

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    const std::string_view transport = argc >= 3 ? argv[1] : "";
    if (transport != "shm" && transport != "sockets")
      throw std::runtime_error("usage: bench_tcp shm|sockets FOLDER [OP...]");
    bench_tcp::compare_all(transport == "shm", argv[2], {argv + 3, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bench_tcp: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
