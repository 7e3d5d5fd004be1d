// Implements `rankwise bench`. Sizes, algorithm bandwidth and bus bandwidth are defined as in
// nccl-tests, so that the two tools' figures can be compared.

#include "bench/bench.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>
#include <rankwise/rankwise.hpp>

#include "calibrate/network/measurements.hpp"
#include "rankwise/detail/config/launcher.hpp"
#include "rankwise/detail/config/played_ranks.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/detail/util/descriptor.hpp"
#include "rankwise/detail/util/units.hpp"
#include "rankwise/errors.hpp"
#include "util/files.hpp"
#include "util/json_output.hpp"

namespace rankwise::cli {
namespace {

using namespace std::chrono_literals;
using Seconds = std::chrono::duration<double>;

/// Each size is timed for about this long.
constexpr Seconds kTimePerSize = 300ms;

/// A kind of call that can be timed.
struct Op {
  // What a requested size means. For Partitioned, it is the sum of all ranks' parts.
  enum class Size { None, Whole, Partitioned };

  std::string_view name;
  Size size;
  /// Makes the call once. `whole` and `other` both have the requested size.
  void (*call)(const ProcessGroup& world, const Tensor& whole, const Tensor& other);
};

Tensor part_of(const ProcessGroup& world, const Tensor& whole) {
  return whole.slice(0, whole.numel() / world.size());
}

using enum Op::Size;
constexpr std::array<Op, 11> kOps{{
    {"allreduce", Whole, [](auto& w, auto& a, auto&) { w.allreduce(a); }},
    {"reduce", Whole, [](auto& w, auto& a, auto&) { w.reduce(a, ReduceOp::Sum, 0); }},
    {"broadcast", Whole, [](auto& w, auto& a, auto&) { w.broadcast(a, 0); }},
    {"allgather", Partitioned, [](auto& w, auto& a, auto& b) { w.allgather(part_of(w, b), a); }},
    {"reduce_scatter", Partitioned,
     [](auto& w, auto& a, auto& b) { w.reduce_scatter(a, part_of(w, b)); }},
    {"gather", Partitioned, [](auto& w, auto& a, auto& b) { w.gather(part_of(w, b), a, 0); }},
    {"scatter", Partitioned, [](auto& w, auto& a, auto& b) { w.scatter(a, part_of(w, b), 0); }},
    {"alltoall", Partitioned, [](auto& w, auto& a, auto& b) { w.alltoall(a, b); }},
    {"barrier", None, [](auto& w, auto&, auto&) { w.barrier(); }},
    {"split", None, [](auto& w, auto&, auto&) { w.split(0); }},
    {"sendrecv", Whole,
     [](auto& w, auto& a, auto& b) {
       const int n = w.size();
       if (n == 1) return b.copy_from(a);
       Batch(w).send(a, (w.rank() + 1) % n).recv(b, (w.rank() + n - 1) % n).submit().wait();
     }},
}};

const Op& find_op(const std::string& name) {
  const std::optional<CallKind> kind = parse_op(name);
  const auto* op = std::ranges::find(kOps, kind ? op_name(*kind) : "", &Op::name);
  if (op != kOps.end()) return *op;
  std::vector<std::string_view> names(kOps.size());
  std::ranges::transform(kOps, names.begin(), &Op::name);
  throw UsageError(fmt::format("--op is {}, but must be one of {}", detail::quote(name),
                               fmt::join(names, ", ")));
}

/// Returns the bytes that the busiest link carries, as a multiple of the call's size.
double bus_factor(const Op& op, double ranks) {
  if (op.name == "allreduce") return 2 * (ranks - 1) / ranks;
  return op.size == Partitioned ? (ranks - 1) / ranks : 1;
}

/// Makes `count` calls, and returns the mean time of one on the slowest rank.
template <class Call>
Seconds time_calls(const ProcessGroup& world, std::int64_t count, Call call) {
  world.barrier();
  const std::chrono::nanoseconds start = world.now();
  for (std::int64_t i = 0; i < count; ++i) call();
  Stream::current(world.device()).synchronize();
  double seconds = Seconds(world.now() - start).count() / static_cast<double>(count);
  world.allreduce(Tensor::wrap(std::span(&seconds, 1)), ReduceOp::Max);
  return Seconds(seconds);
}

Seconds measure(const ProcessGroup& world, const Op& op, std::int64_t elements, bool simulated) {
  const Device device = simulated ? Device::meta() : world.device();
  const Tensor whole = Tensor::zeros({elements}, DType::Float32, device);
  const Tensor other = Tensor::zeros({elements}, DType::Float32, device);
  const auto call = [&] { op.call(world, whole, other); };
  if (simulated) return time_calls(world, 1, call);

  // The tensors are written first. Otherwise all of their pages would map to the kernel's one page
  // of zeros, which is always in the cache.
  for (const Tensor& tensor : {whole, other}) {
    if (device == Device::cpu()) std::ranges::fill(tensor.values<float>(), -0.0F);
  }
  call();
  const Seconds guess = time_calls(world, 2, call);
  return time_calls(world, static_cast<std::int64_t>(std::clamp(kTimePerSize / guess, 3.0, 1e5)),
                    call);
}

/// The figures of one size. The members have the names of the columns.
struct BenchResult {
  std::string op;
  int ranks;
  std::int64_t bytes;
  double time_us;
  double algbw_GBps;
  double busbw_GBps;
};

BenchResult time_size(const ProcessGroup& world, const Op& op, std::int64_t size, bool simulated) {
  const std::int64_t parts = op.size == Partitioned ? world.size() : 1;
  const std::int64_t elements = size / 4 / parts * parts;
  const Seconds time = measure(world, op, elements, simulated);
  const double speed = time > 0s ? 4 * static_cast<double>(elements) / time.count() / 1e9 : 0;
  return {.op = std::string(op.name),
          .ranks = world.size(),
          .bytes = 4 * elements,
          .time_us = time.count() * 1e6,
          .algbw_GBps = speed,
          .busbw_GBps = speed * bus_factor(op, world.size())};
}

/// While it lives, what this process writes to standard output goes to standard error.
class StdoutToStderr {
 public:
  StdoutToStderr() { dup2(STDERR_FILENO, STDOUT_FILENO); }
  ~StdoutToStderr() {
    std::fflush(stdout);
    dup2(stdout_.number(), STDOUT_FILENO);
  }

 private:
  detail::Descriptor stdout_{fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "stdout"};
};

void print_line(bool csv, const std::array<std::string, 6>& cells) {
  print(csv ? fmt::format("{}\n", fmt::join(cells, ","))
            : fmt::format("{:14} {:>13}\n", cells[0],
                          fmt::join(cells.begin() + 1, cells.end(), " ")));
}

void print_result(bool csv, const BenchResult& result) {
  print_line(csv, {result.op, std::to_string(result.ranks), std::to_string(result.bytes),
                   fmt::format("{:.3f}", result.time_us), fmt::format("{:.6g}", result.algbw_GBps),
                   fmt::format("{:.6g}", result.busbw_GBps)});
}

JsonOutput result_json(const BenchResult& result) {
  return {{"op", result.op},
          {"ranks", result.ranks},
          {"bytes", result.bytes},
          {"time_us", result.time_us},
          {"algbw_GBps", result.algbw_GBps},
          {"busbw_GBps", result.busbw_GBps}};
}

}  // namespace

void run_bench(const Bench& bench) {
  const Op& op = find_op(bench.op);
  std::vector<std::int64_t> sizes;
  for (const std::string& text : bench.sizes) {
    const std::optional<std::int64_t> bytes = detail::parse_bytes(text);
    if (!bytes) {
      throw UsageError(
          fmt::format("--sizes has {}, but a size is a count of bytes such as 8, 64KiB or 1GB",
                      detail::quote(text)));
    }
    sizes.push_back(*bytes);
  }
  if (op.size == None) sizes = {0};
  const Config config = load_config(bench.config_file, bench.ranks);
  const Config resolved = detail::resolve(config);
  const bool simulated = resolved.backend == "sim";
  if (simulated && resolved.world_size == 1) {
    print_note("one simulated rank has nobody to talk to; give -n N");
  } else if (simulated && bench.config_file.empty()) {
    print_note(
        "these times are the simulator's predictions; `rankwise run -n N rankwise bench` measures "
        "this host");
  }

  // NCCL logs to standard output, which must hold nothing but the document.
  auto redirection = bench.json ? std::make_unique<StdoutToStderr>() : nullptr;
  JsonOutput results;  // It stays null in a process that does not have the first rank.
  const int first_played = detail::PlayedRanks(resolved).list().front();
  run(config, [&](ProcessGroup& world) {
    const bool is_first = world.rank() == first_played;
    if (is_first && !bench.json)
      print_line(bench.csv, {"op", "ranks", "bytes", "time_us", "algbw_GBps", "busbw_GBps"});
    for (const std::int64_t size : sizes) {
      const BenchResult result = time_size(world, op, size, simulated);
      if (is_first && bench.json) results.push_back(result_json(result));
      if (is_first && !bench.json) print_result(bench.csv, result);
    }
  });
  redirection.reset();
  if (results.is_null()) return;
  print(json_text({{"backend", resolved.backend}, {"predicted", simulated}, {"results", results}}));
}

}  // namespace rankwise::cli
