// Implements Random and SameSeed. Each draw is a SplitMix64 hash of the seed and the position, so a
// stream can start at any position.

#include "rankwise/random.hpp"

#include <fmt/format.h>

#include <cmath>
#include <numbers>
#include <utility>

#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/detail/util/splitmix.hpp"

namespace rankwise {
namespace {

using detail::splitmix64;

/// Separates the numbers that are derived from one seed for different uses. Stored streams and
/// users' results depend on these values.
enum class Purpose : std::uint64_t { Draw = 0, Name = 1, Index = 2 };

std::uint64_t derive(std::uint64_t seed, Purpose purpose, std::uint64_t word) {
  return splitmix64(splitmix64(splitmix64(seed) + static_cast<std::uint64_t>(purpose)) ^
                    splitmix64(word));
}

double fraction_of(std::uint64_t bits) { return static_cast<double>(bits >> 11) * 0x1p-53; }

}  // namespace

std::uint64_t Random::operator()() { return derive(seed_, Purpose::Draw, position_++); }

double Random::uniform() { return fraction_of((*this)()); }

// Rejection sampling would take a varying number of draws, so this accepts a bias of less than
// count / 2^64.
std::int64_t Random::below(std::int64_t count) {
  if (count < 1) throw UsageError(fmt::format("below({}): the count must be above 0", count));
  return static_cast<std::int64_t>(__uint128_t{(*this)()} * static_cast<std::uint64_t>(count) >>
                                   64);
}

// This is the Box-Muller transform.
double Random::normal() {
  const std::uint64_t bits = (*this)();
  return std::sqrt(-2 * std::log(1 - fraction_of(bits))) *
         std::cos(2 * std::numbers::pi * fraction_of(splitmix64(bits)));
}

Random Random::keyed(std::string_view name) const {
  std::uint64_t seed = derive(seed_, Purpose::Name, name.size());
  for (const char byte : name) seed = splitmix64(seed ^ static_cast<unsigned char>(byte));
  return Random(seed);
}

Random Random::keyed(std::int64_t index) const {
  return Random(derive(seed_, Purpose::Index, static_cast<std::uint64_t>(index)));
}

Random& rank_random(const ProcessGroup& group) {
  return detail::Rank::of(group).helper_state().random;
}

Random keyed_random(const ProcessGroup& group, std::string_view name) {
  return detail::Rank::of(group).helper_state().common.keyed(name);
}

Random keyed_random(const ProcessGroup& group, std::int64_t index) {
  return detail::Rank::of(group).helper_state().common.keyed(index);
}

SameSeed::SameSeed(const ProcessGroup& group, After after, CallSite site)
    : group_(group), after_(after), seed_(rank_random(group)()) {
  const detail::HelperCall call(after == After::Keep ? "SameSeed, kept" : "SameSeed", group, site);
  call.group.broadcast(call.wrap(std::span(&seed_, 1)), 0, site);
  saved_stream_ = std::exchange(rank_random(group), Random(seed_));
  ++detail::Rank::of(group).helper_state().seed_scopes;
}

SameSeed::~SameSeed() {
  detail::Rank& rank = detail::Rank::of(group_);
  detail::HelperState& helper_state = rank.helper_state();
  const bool outermost = --helper_state.seed_scopes == 0;
  if (after_ == After::Keep) return;
  // If the saved stream is not the rank's initial one, an earlier scope may have left it to all
  // members. It is then keyed by the rank, so that the members differ again.
  const bool may_be_shared =
      outermost && saved_stream_.seed() != helper_state.initial_random.seed();
  helper_state.random =
      may_be_shared ? Random(saved_stream_()).keyed(rank.identity().rank) : saved_stream_;
}

}  // namespace rankwise
