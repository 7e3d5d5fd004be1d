// Implements commit() and admit_newcomers().
//
// A commit is a barrier, which a member enters once its inputs are complete. A member that passes
// it knows that all have entered. A member whose barrier fails cannot know, so it asks the
// membership protocol, whose decision says how many commits all survivors have entered.

#include "rankwise/elastic.hpp"

#include <fmt/format.h>

#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/detail/group/gpu_calls.hpp"
#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/detail/membership/generation.hpp"
#include "rankwise/detail/scope_exit.hpp"
#include "rankwise/scalars.hpp"

namespace rankwise {
namespace {

using detail::ElasticMember;
using detail::HelperCall;
using detail::MembershipChange;

void run_update(ElasticMember& member, const std::function<void()>& update) {
  member.updating = true;
  const detail::ScopeExit reset([&] { member.updating = false; });
  update();
}

}  // namespace

void commit(const ProcessGroup& world, const std::function<void()>& update, CallSite site) {
  const HelperCall call("commit", world, std::move(site));
  call.require_whole_world();
  if (!update) call.refuse("it was given an empty function");
  ElasticMember* member = detail::elastic_member_of(world);
  if (member == nullptr) return update();
  if (member->updating) call.refuse("it was called within the update of another commit");

  detail::Rank& rank = detail::Rank::of(world);
  Stream::current(rank.placement().gpu.value_or(world.device())).synchronize(call.site);
  detail::wait_for_queued_calls(world);
  // A program that has caught the world's error may have no valid inputs.
  rank.require_running();
  const std::int64_t number = member->enter_commit();
  try {
    std::ignore = max_across(call.group, number, call.name, call.site);
  } catch (const MembershipChange&) {
    const detail::Decision& decision = member->leave(rank.close());
    if (decision.kind == detail::Decision::Kind::Next && decision.view.commits >= number)
      run_update(*member, update);
    throw;
  }
  run_update(*member, update);
}

void admit_newcomers(const ProcessGroup& world, CallSite site) {
  const HelperCall call("admit_newcomers", world, std::move(site));
  call.require_whole_world();
  ElasticMember* member = detail::elastic_member_of(world);
  if (member == nullptr) return;

  detail::Rank& rank = detail::Rank::of(world);
  const bool seen = rank.identity().rank == 0 && member->client().has_newcomers(world.now());
  if (max_across(call.group, seen ? 1 : 0, call.name, call.site) == 0) return;
  const detail::RankLock::Guard guard(rank.lock(), {.function = "admit_newcomers"});
  rank.primitive().abort(std::make_exception_ptr(MembershipChange(
      fmt::format("rank 0 has seen newcomers, which join the job at {}", call.location()))));
  rank.require_running();
}

}  // namespace rankwise
