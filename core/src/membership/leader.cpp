// Implements leader.hpp.

#include "membership/leader.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/membership/generation.hpp"

namespace rankwise::detail {
namespace {

template <class Predicate>
std::set<int> ids_where(const View& view, Predicate holds) {
  std::set<int> ids;
  for (const Peer& member : view.members) {
    if (holds(member.id)) ids.insert(member.id);
  }
  return ids;
}

/// Returns whether the members for whose ids `holds` is true are more than half of the view, or
/// exactly half with its rank 0.
template <class Predicate>
bool is_quorum(const View& view, Predicate holds) {
  const auto twice = 2 * std::ranges::count_if(view.members, holds, &Peer::id);
  const auto size = std::ssize(view.members);
  return twice > size || (twice == size && holds(view.members.front().id));
}

Decision job_fails(std::string reason) {
  return {.kind = Decision::Kind::Failed, .reason = std::move(reason)};
}

std::string no_quorum_text(const View& view, const std::set<int>& left) {
  const std::set<int> missing = ids_where(view, [&](int id) { return !left.contains(id); });
  return fmt::format(
      "without {}, only {} of {} members are left; the job needs more than half of them, or half "
      "with member {}",
      format_members({missing.begin(), missing.end()}), left.size(), view.members.size(),
      view.members.front().id);
}

}  // namespace

MembershipLimits::MembershipLimits(const Config& config)
    : timeout(config.timeout),
      patience(config.intervals.survey),
      silence(std::max(patience, std::min(timeout, config.intervals.silence))) {}

void Leader::add(const MembershipMessage& status, Time now) {
  Answer& answer = answers_[status.from.id];
  answer.heard = now;
  if (!answer.report) answer.report = status.report;
  if (status.view && status.accepted_round > answer.accepted_round) {
    answer.accepted = status.view;
    answer.accepted_round = status.accepted_round;
  }
}

Leader::Step Leader::step(const Context& context) {
  if (std::optional<Decision> end = find_end()) return std::move(*end);
  const View& view = context.view;
  const auto has_answered = [&](int id) { return answers_.contains(id); };
  const auto has_accepted = [&](int id) {
    return has_answered(id) && answers_.at(id).accepted_round == round_;
  };
  if (proposal_ && is_quorum(view, has_accepted)) return Chosen();

  const auto lives = [&](int id) { return !context.dead.contains(id); };
  if (!is_quorum(view, lives)) return job_fails(no_quorum_text(view, ids_where(view, lives)));
  if (proposal_ || !is_quorum(view, has_answered)) return Wait();

  // An earlier round may have chosen this view, and some members may have started it already.
  if (const View* accepted = latest_accepted()) {
    proposal_ = *accepted;
    return Propose();
  }
  return choose_members(context);
}

std::string Leader::why_no_quorum(const Context& context) const {
  return no_quorum_text(context.view, survivors(context));
}

// A world that ends well for one rank has been finished by all.
std::optional<Decision> Leader::find_end() const {
  for (const auto& [id, answer] : answers_) {
    if (!answer.report) continue;
    if (answer.report->kind == Report::Kind::Finished)
      return Decision{.kind = Decision::Kind::Finished, .preemption = answer.report->preemption};
    if (answer.report->kind == Report::Kind::Failed)
      return job_fails(fmt::format("member {} has failed: {}", id, answer.report->error));
  }
  return std::nullopt;
}

const View* Leader::latest_accepted() const {
  const auto latest = std::ranges::max_element(
      answers_, {}, [](const auto& entry) { return entry.second.accepted_round; });
  const std::optional<View>& accepted = latest->second.accepted;
  return accepted ? &*accepted : nullptr;
}

std::map<int, int> Leader::count_blames() const {
  std::map<int, int> blames;
  for (const auto& [id, answer] : answers_) {
    if (!answer.report) continue;
    for (const int blamed : answer.report->blamed) ++blames[blamed];
  }
  return blames;
}

bool Leader::awaits(int id, bool blamed, const Context& context) const {
  const MembershipLimits& limits = context.limits;
  const Time waited = context.now - context.since;
  // However long the recovery has taken, each member gets the time to answer this round.
  if (context.now - began_ < limits.patience / 2) return true;
  if (context.view.number < 0) return waited < limits.timeout;
  if (blamed) return waited < limits.patience;
  // A process that answers has a program that still computes, or that is still unwinding.
  const auto answer = answers_.find(id);
  const bool answers =
      answer != answers_.end() && context.now - answer->second.heard < limits.silence;
  return waited < limits.silence + (answers ? limits.timeout : Time::zero());
}

std::set<int> Leader::survivors(const Context& context) const {
  return ids_where(context.view, [&](int id) {
    return !context.dead.contains(id) && answers_.contains(id) && answers_.at(id).report;
  });
}

Leader::Step Leader::choose_members(const Context& context) {
  const View& view = context.view;
  const std::map<int, int> blames = count_blames();
  std::set<int> ids = survivors(context);
  const auto is_kept = [&](int id) { return ids.contains(id); };
  for (const Peer& member : view.members) {
    const bool is_missing = !ids.contains(member.id) && !context.dead.contains(member.id);
    if (is_missing && awaits(member.id, blames.contains(member.id), context)) return Wait();
  }
  if (!is_quorum(view, is_kept)) return Wait();  // The network may heal.

  const bool all_survive = ids.size() == view.members.size();
  if (all_survive && !blames.empty()) {
    // A rank has woken just now, or a link between two ranks is cut. With the same members, the job
    // could time out for ever. So the member that is blamed most is dropped, or the last of those.
    const auto by_count = [](const auto& entry) { return std::pair(entry.second, entry.first); };
    ids.erase(std::ranges::max_element(blames, {}, by_count)->first);
    // Of two members, only rank 0 can go on alone, whichever is to blame.
    if (view.members.size() == 2) ids = {view.members.front().id};
    if (!is_quorum(view, is_kept)) return job_fails(no_quorum_text(view, ids));
  }
  if (std::ssize(ids) < context.sizes.min_size) {
    return job_fails(fmt::format("only {} of {} members are left, and \"elastic.min_size\" is {}",
                                 ids.size(), view.members.size(), context.sizes.min_size));
  }
  // Only admit_newcomers() ends a world without blaming a rank.
  proposal_ = make_view(ids, all_survive && blames.empty() && view.number >= 0, context);
  return Propose();
}

View Leader::make_view(const std::set<int>& ids, bool admits, const Context& context) const {
  View next{.number = context.view.number + 1,
            .next_id = context.view.next_id,
            .commits = std::numeric_limits<std::int64_t>::max()};
  for (const Peer& member : context.view.members) {
    if (!ids.contains(member.id)) continue;
    next.members.push_back(member);
    next.commits = std::min(next.commits, answers_.at(member.id).report.value().commits);
  }
  // The survivors stay a quorum, so newcomers that fail cannot end the job.
  const int max_size =
      std::min(context.sizes.max_size.value_or(kMaxWorldSize), 2 * static_cast<int>(ids.size()));
  for (const std::string& address : context.newcomers) {
    if (admits && std::ssize(next.members) < max_size)
      next.members.push_back({address, next.next_id++});
  }
  return next;
}

}  // namespace rankwise::detail
