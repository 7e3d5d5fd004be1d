// Implements Sampler. The shuffle is a keyed permutation that is computed for one index at a time,
// so it needs no memory.

#include "rankwise/train/sampler.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "parameters/parts.hpp"
#include "rankwise/detail/util/splitmix.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::train {
namespace {

using detail::splitmix64;

/// Returns the image of `index` under a keyed permutation of [0, count). A Feistel network permutes
/// the range up to the next even power of two, and is applied again until the result is below
/// `count`. Unlike std::shuffle, it gives the same order with every standard library.
std::uint64_t permute(std::uint64_t index, std::uint64_t count, std::uint64_t key) {
  constexpr int kRounds = 8;
  const int half = std::max(2, static_cast<int>(std::bit_width(count - 1) + 1) / 2);
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  do {
    std::uint64_t left = index >> half;
    std::uint64_t right = index & mask;
    for (int round = 0; round < kRounds; ++round) {
      left = std::exchange(right, (left + splitmix64(splitmix64(key + round) ^ right)) & mask);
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
  if (options.drop_last && options.samples < options.batch_size) {
    throw UsageError(fmt::format(
        "a sampler with drop_last has no batches, because its {} samples are fewer than its "
        "batch_size of {}",
        options.samples, options.batch_size));
  }
}

std::int64_t Sampler::steps_per_epoch() const {
  if (options_.drop_last) return options_.samples / options_.batch_size;
  return (options_.samples - 1) / options_.batch_size + 1;
}

std::vector<std::int64_t> Sampler::batch(std::int64_t epoch, std::int64_t step, int part,
                                         int parts) const {
  if (epoch < 0 || step < 0 || step >= steps_per_epoch()) {
    throw UsageError(fmt::format("there is no step {} of epoch {}; an epoch has {} steps", step,
                                 epoch, steps_per_epoch()));
  }
  return batch_at(epoch, step * options_.batch_size, part, parts);
}

std::vector<std::int64_t> Sampler::current(int part, int parts) const {
  return batch_at(epoch_, position_, part, parts);
}

void Sampler::advance() {
  position_ += std::min(options_.batch_size, options_.samples - position_);
  end_epoch_if_done();
}

void Sampler::end_epoch_if_done() {
  if (options_.samples - position_ >= (options_.drop_last ? options_.batch_size : 1)) return;
  position_ = 0;
  ++epoch_;
}

State Sampler::state() {
  const Tensor tensor = Tensor::zeros({5}, DType::Int64);
  const std::span stored = tensor.values<std::int64_t>();
  const std::array<std::int64_t, 3> order{
      options_.samples, static_cast<std::int64_t>(options_.seed), options_.shuffle ? 1 : 0};
  const auto save = [this, stored, order] {
    std::ranges::copy(std::array{order[0], order[1], order[2], epoch_, position_}, stored.begin());
  };
  const auto why_refused = [options = options_, order](const Tensor& loaded) -> std::string {
    const std::span place = loaded.values<const std::int64_t>();
    if (!std::ranges::equal(order, place.first(3))) {
      return fmt::format(
          "its sampler had {} samples, seed {} and shuffle {}; this one has {}, {} and {}, and "
          "would repeat some samples and miss others",
          place[0], static_cast<std::uint64_t>(place[1]), place[2] != 0, options.samples,
          options.seed, options.shuffle);
    }
    const bool in_range = place[3] >= 0 && place[4] >= 0 && place[4] < options.samples;
    return in_range ? "" : "its sampler's place is out of range";
  };
  const auto load = [this, stored] {
    epoch_ = stored[3];
    position_ = stored[4];
    end_epoch_if_done();  // The run that saved it may have had smaller or short batches.
  };
  return State().add_entry(
      "sampler/place",
      {.tensor = tensor, .before_save = save, .after_load = load, .why_refused = why_refused});
}

std::vector<std::int64_t> Sampler::batch_at(std::int64_t epoch, std::int64_t first, int part,
                                            int parts) const {
  if (part < 0 || part >= parts)
    throw UsageError(fmt::format("a batch has no part {} of {}", part, parts));
  const std::int64_t size = std::min(options_.batch_size, options_.samples - first);
  const auto start = [&](std::int64_t p) { return first + share_start(size, p, parts); };
  const std::uint64_t key = splitmix64(splitmix64(options_.seed) + epoch);

  std::vector<std::int64_t> indices;
  for (std::int64_t position = start(part); position < start(part + 1); ++position) {
    indices.push_back(options_.shuffle
                          ? static_cast<std::int64_t>(permute(position, options_.samples, key))
                          : position);
  }
  return indices;
}

}  // namespace rankwise::train
