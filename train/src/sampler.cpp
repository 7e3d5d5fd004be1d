#include "rankwise/train/sampler.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "rankwise/detail/mix.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::train {
namespace {

using detail::mix;

/// Where a keyed permutation of [0, count) takes `index`. A Feistel network permutes the next even
/// power of two, and is applied again until the result is in range. Unlike std::shuffle, it is the
/// same in every standard library.
std::uint64_t permute(std::uint64_t index, std::uint64_t count, std::uint64_t key) {
  constexpr int kRounds = 8;
  const int half = std::max(2, static_cast<int>(std::bit_width(count - 1) + 1) / 2);
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  do {
    std::uint64_t left = index >> half;
    std::uint64_t right = index & mask;
    for (int round = 0; round < kRounds; ++round) {
      left = std::exchange(right, (left + mix(mix(key + round) ^ right)) & mask);
    }
    index = left << half | right;
  } while (index >= count);
  return index;
}

}  // namespace

Sampler::Sampler(SamplerOptions options) : options_(options) {
  if (options.samples < 1 || options.batch_size < 1) {
    throw UsageError(fmt::format("a sampler needs samples and batch_size above 0, not {} and {}",
                                 options.samples, options.batch_size));
  }
}

std::int64_t Sampler::steps_per_epoch() const {
  return (options_.samples - 1) / options_.batch_size + 1;
}

std::vector<std::int64_t> Sampler::batch(std::int64_t epoch, std::int64_t step, int part,
                                         int parts) const {
  if (epoch < 0 || step < 0 || step >= steps_per_epoch() || part < 0 || part >= parts) {
    throw UsageError(
        fmt::format("there is no part {} of {} in step {} of epoch {}; an epoch has {} steps", part,
                    parts, step, epoch, steps_per_epoch()));
  }
  const std::int64_t first = step * options_.batch_size;
  const std::int64_t size = std::min(options_.batch_size, options_.samples - first);
  const auto start = [&](std::int64_t p) {
    return first + size / parts * p + std::min(p, size % parts);
  };
  const std::uint64_t key = mix(mix(options_.seed) + epoch);

  std::vector<std::int64_t> indices;
  for (std::int64_t place = start(part); place < start(part + 1); ++place) {
    indices.push_back(options_.shuffle
                          ? static_cast<std::int64_t>(permute(place, options_.samples, key))
                          : place);
  }
  return indices;
}

}  // namespace rankwise::train
