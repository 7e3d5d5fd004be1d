// Implements the comparison of replicated gradients. Equal bits, the usual case, cost one number in
// an allreduce. Only if bits differ does rank 0 gather a few numbers for each replica, to tell
// shards from replicas that were computed twice by kernels that round differently.

#include "optimizers/replica_check.hpp"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cmath>
#include <map>

#include "parameters/packing.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/detail/util/splitmix.hpp"
#include "util/collective_errors.hpp"

namespace rankwise::train {
namespace {

/// A gradient's norm, and its dot products with two fixed vectors of random numbers in [-1, 1].
using GradientSketch = std::array<double, 3>;

GradientSketch sketch_of(const Tensor& gradient, const CallSite& site) {
  const Tensor doubles = detail::on_host(gradient, site).to(DType::Float64);
  std::array<long double, 3> sums{};
  std::uint64_t index = 0;
  for (const long double value : doubles.values<const double>()) {
    const std::uint64_t random = detail::splitmix64(++index);
    sums[0] += value * value;
    sums[1] += value * static_cast<std::int32_t>(random) * 0x1p-31L;
    sums[2] += value * static_cast<std::int32_t>(random >> 32) * 0x1p-31L;
  }
  return {static_cast<double>(std::sqrt(sums[0])), static_cast<double>(sums[1]),
          static_cast<double>(sums[2])};
}

/// The tolerance allows for the error of 16-bit arithmetic. Its second term is for a gradient that
/// should be zero, and holds only rounding errors.
bool sketches_agree(const GradientSketch& a, const GradientSketch& b, double norm) {
  const double tolerance = 1e-2 * std::max(a[0], b[0]) + 1e-6 * norm;
  return std::ranges::equal(a, b, [&](double x, double y) { return std::abs(x - y) <= tolerance; });
}

void compare_sketches(const detail::HelperCall& call, const std::vector<std::string>& gathered,
                      double norm) {
  std::map<std::int64_t, std::pair<int, GradientSketch>> first_holders;
  for (int member = 0; member < std::ssize(gathered); ++member) {
    const int rank = call.group.global_rank(member);
    for (Unpacker in{gathered[member]}; !in.bytes.empty();) {
      const std::int64_t id = in.number();
      const std::string name = in.text();
      GradientSketch sketch{};
      for (double& value : sketch) value = std::bit_cast<double>(in.number());
      const auto& [first_rank, first] = first_holders.try_emplace(id, rank, sketch).first->second;
      if (rank == first_rank || sketches_agree(first, sketch, norm)) continue;
      throw MismatchError(
          fmt::format("{} at {}: parameter {}: ranks {} and {} hold replicas of it whose gradients "
                      "differ, with the norms {:.6g} and {:.6g}\nhint: a parameter that is split "
                      "needs its `part`; the gradients of replicas must be reduced before admit()",
                      call.name, call.location(), detail::quote(name), first_rank, rank, first[0],
                      sketch[0]),
          {std::min(first_rank, rank), std::max(first_rank, rank)});
    }
  }
}

}  // namespace

std::uint64_t replica_checksum(const std::vector<detail::GradientReplica>& replicas, bool with_gpus,
                               const CallSite& site) {
  std::uint64_t sum = 0;
  for (const auto& [name, gradient, ownership] : replicas) {
    if (gradient.device() != Device::cpu() && !with_gpus) continue;
    sum += replica_term(ownership, detail::fingerprint(gradient, site));
  }
  return sum;
}

void require_close_replicas(const detail::HelperCall& call,
                            const std::vector<detail::GradientReplica>& replicas, double norm) {
  Packer out;
  for (const auto& [name, gradient, ownership] : replicas) {
    if (!detail::has_values(gradient.device())) continue;
    out.number(ownership.id).text(name);
    for (const double value : sketch_of(gradient, call.site))
      out.number(std::bit_cast<std::int64_t>(value));
  }
  const std::vector<std::string> gathered = call.gather(out.bytes, 0);
  run_and_share_error(call, [&] { compare_sketches(call, gathered, norm); });
}

}  // namespace rankwise::train
