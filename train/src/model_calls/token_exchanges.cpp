// Implements TokenExchanges. For each set of members, it keeps the line of the first call.

#include "model_calls/token_exchanges.hpp"

#include <algorithm>
#include <array>

#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::train {
namespace {

bool is_plain_reduction(const Operation& call) {
  return call.kind == CallKind::AllReduce || call.kind == CallKind::Reduce;
}

/// Returns whether a collective hands on a member's floats, and more of them than a metric has.
bool hands_on_activations(const Operation& call) {
  return !is_plain_reduction(call) && detail::is_float(call.tensor().dtype()) &&
         call.tensor().numel() > 1;
}

/// Returns whether a collective has room for tokens at all.
bool has_room_for_tokens(const Operation& call) {
  const std::int64_t elements = std::max(call.in.numel(), call.out.numel());
  return is_plain_reduction(call) ? elements >= call.group->size() : elements > 1;
}

}  // namespace

void TokenExchanges::note(const Operation& call, bool in_model, bool before_first_step,
                          const std::function<bool()>& is_library_call) {
  if (call.is_transfer()) {
    if (in_model) peers_.try_emplace(call.group->global_rank(call.peer), call.site);
    return;
  }
  // An allgather between later steps is taken for logging. Tokens would have come before the first.
  const bool watched = in_model || (before_first_step && call.kind == CallKind::AllGather);
  const bool is_common =
      call.kind != CallKind::AllToAll && !(watched && hands_on_activations(call));
  if (is_common && !(in_model && has_room_for_tokens(call))) return;

  const auto& members = call.group->members;
  const auto is_known = [&](const Collective& known) {
    return known.is_common == is_common && (known.members == members || *known.members == *members);
  };
  if (std::ranges::none_of(collectives_, is_known) && !is_library_call())
    collectives_.push_back({members, call.site, is_common});
}

std::optional<CallSite> TokenExchanges::find(const MemberSet& small, const MemberSet& large,
                                             bool of_small) const {
  const auto leaves_group = [&](std::span<const int> ranks) {
    return large.contains(ranks) && !small.contains(ranks);
  };
  for (const Collective& collective : collectives_) {
    if ((of_small || !collective.is_common) && leaves_group(*collective.members))
      return collective.site;
  }
  for (const auto& [peer, at] : peers_) {
    if (leaves_group(std::array{peer})) return at;
  }
  return std::nullopt;
}

}  // namespace rankwise::train
