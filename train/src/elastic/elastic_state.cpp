// Implements ElasticState and without_spares(). A restore ends with a commit, and only a commit
// drops what the members have kept. So a rank may be lost at any point of a restore.

#include "rankwise/train/elastic_state.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "elastic/piece_exchange.hpp"
#include "parameters/ownership.hpp"
#include "parameters/state_checks.hpp"
#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/elastic.hpp"
#include "util/collective_errors.hpp"

namespace rankwise::train {
namespace {

using detail::HelperCall;

std::shared_ptr<MemberRecord> record_for_new_state(const HelperCall& call,
                                                   detail::ElasticMember& member) {
  auto record = member.attachments.get<MemberRecord>("elastic state");
  if (std::exchange(record->generation, member.view().number) == member.view().number)
    call.refuse("this generation has made one already; put all of the run's state into one");
  if (record.use_count() > 2)
    call.refuse("that of an earlier generation is still alive; make it within rank_main");
  record->knows_the_run |= !member.is_newcomer;
  return record;
}

/// Collective: refuses now a state that a later generation could not restore.
void require_restorable(const HelperCall& call, const State& state) {
  require_none_in_flight(call, state, true);
  run_and_share_error(call, [&] { require_writable(call, state); });
  std::vector<NamedPiece> pieces;
  for (const auto& [name, entry] : detail::entries_of(state))
    pieces.push_back({name, entry.tensor.dtype(), piece_of(entry.tensor, entry.part)});
  assign_owners(call, pieces);
}

/// Collective: does what a load does once the tensors are filled.
void finish_restore(const HelperCall& call, const RestorePlan& plan, const State& state) {
  const auto is_missing = [&](const std::string& name) {
    return std::ranges::binary_search(plan.missing, name);
  };
  run_and_share_error(call, [&] {
    for (const auto& [name, entry] : detail::entries_of(state)) {
      if (!entry.why_refused || is_missing(name)) continue;
      const std::string reason = entry.why_refused(detail::on_host(entry.tensor, call.site));
      if (!reason.empty()) call.refuse("the run's state does not suit this rank: " + reason);
    }
  });
  for (const auto& [name, entry] : detail::entries_of(state)) {
    if (!is_missing(name)) {
      finish_load(entry, call.site);
    } else if (entry.if_missing) {
      entry.if_missing(plan.step.value());
    }
  }
}

}  // namespace

ElasticState::ElasticState(ProcessGroup world, const State& state, Checkpoints* checkpoints,
                           CallSite site)
    : world_(std::move(world)) {
  const HelperCall call("ElasticState", world_, std::move(site));
  call.require_whole_world();
  const auto load_checkpoint = [&] {
    const auto step = checkpoints ? checkpoints->load_latest(state, call.site) : std::nullopt;
    step_ = step.value_or(0);
    origin_ = step ? Origin::Checkpoint : Origin::Start;
  };
  detail::ElasticMember* member = detail::elastic_member_of(world_);
  if (member == nullptr) {
    load_checkpoint();
    return;
  }

  const std::shared_ptr<MemberRecord> record = record_for_new_state(call, *member);
  require_restorable(call, state);
  keeper_ = std::make_unique<StateKeeper>(call, state, record);
  const RestorePlan plan = plan_restore(call, *record, state);
  if (plan.step) {
    step_ = *plan.step;
    origin_ = Origin::Members;
    const KeptState nothing;
    exchange_pieces(world_, plan.moves, record->kept ? *record->kept : nothing, state, call.site);
    finish_restore(call, plan, state);
  } else {
    load_checkpoint();
    went_back_ = !plan.loss.empty();
  }
  if (went_back_ && world_.rank() == 0) {
    const std::string to = origin_ == Origin::Checkpoint
                               ? fmt::format("goes back to the checkpoint of step {}", step_)
                               : "starts again from step 0, because it has no checkpoint";
    std::fprintf(stderr, "rankwise: %s, so the run %s\n", plan.loss.c_str(), to.c_str());
  }
  // After a load or at the start, the program may still set weights, so nothing is kept yet.
  const auto drop_old_state = [&] {
    record->knows_the_run = true;
    record->kept.reset();
    if (plan.step) keeper_->run_update([] {}, step_, call.site);
  };
  rankwise::commit(world_, drop_old_state, call.site);
}

ElasticState::~ElasticState() = default;

void ElasticState::commit(const std::function<void()>& update, CallSite site) {
  const HelperCall call("ElasticState::commit", world_, std::move(site));
  if (!update) call.refuse("it was given an empty function");
  if (keeper_) keeper_->require_unchanged(call);
  const auto count_step = [&] {
    keeper_ ? keeper_->run_update(update, step_ + 1, call.site) : update();
    ++step_;
  };
  rankwise::commit(world_, count_step, call.site);
}

std::optional<ProcessGroup> without_spares(const ProcessGroup& group, int multiple, CallSite site) {
  const HelperCall call("without_spares", group, std::move(site));
  if (multiple < 1) call.refuse(fmt::format("the multiple is {}, below 1", multiple));
  if (multiple > group.size()) {
    call.refuse(fmt::format("the group has {} ranks, but the layout needs at least {}",
                            group.size(), multiple));
  }
  const int working = group.size() / multiple * multiple;
  if (working == group.size()) return group;
  return group.split(group.rank() < working ? 0 : -1, 0, "without spares", call.site);
}

}  // namespace rankwise::train
