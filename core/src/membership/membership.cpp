// Implements membership.hpp: how a process follows the rounds of Paxos, and how it joins a job.
// What the leader of a round proposes is in leader.cpp.
//
// The rounds of a generation are led by its ranks in turn, from rank 0. A member moves to the next
// round when the leader is dead or silent, and to any later round of which it hears. The founders
// do not know each other's addresses, so their leader is whichever holds the rendezvous's port. It
// names some successors, which lead in turn if it is lost and nobody takes that port.
//
// No message is acknowledged. Each tick repeats the latest, and a process that is a generation
// behind is answered with the current one.

#include "rankwise/detail/membership/membership.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "membership/admission.hpp"
#include "membership/leader.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/util/units.hpp"

namespace rankwise::detail {
namespace {

using Message = MembershipMessage;
using MessageKind = MembershipMessage::Kind;

/// The leader of the founders names at most this many of them, which can take its place.
constexpr std::size_t kMostSuccessors = 16;

}  // namespace

class Membership::State {
 public:
  State(const Config& config, Peer self, Send send)
      : limits_(config),
        sizes_(config.elastic.value_or(Config::Elastic())),
        admission_(config, limits_.patience),
        self_(std::move(self)),
        send_(std::move(send)) {
    if (!takes_part()) return;
    view_.next_id = config.world_size.value();
    for (int id = 0; id < view_.next_id; ++id) view_.members.push_back({.id = id});
    view_.members.at(self_.id) = self_;
  }

  const std::optional<Decision>& decision() const { return decision_; }
  Time patience() const { return limits_.patience; }
  bool takes_part() const { return !is_over() && self_.id != kNewcomer; }
  bool needs_ticks() const { return !is_over() && (report_ || recovery_ || world_is_starting_); }
  void world_started() { world_is_starting_ = false; }

  void report(Report report, Time now) {
    if (is_over()) return;
    decision_.reset();
    report_ = std::move(report);
    waiting_since_ = now;
    world_is_starting_ = false;
    if (takes_part()) begin_recovery(now);
    tick(now);
  }

  void receive(const Message& message, Time now) {
    if (is_over()) return;
    if (!takes_part()) waiting_since_ = now;  // A newcomer waits for as long as the job answers.
    if (message.kind == MessageKind::End) {
      if (message.end && (message.number >= view_.number || !takes_part())) end(*message.end, now);
    } else if (message.kind == MessageKind::Decided) {
      if (message.view && message.view->number > view_.number) install(*message.view, now);
    } else if (message.number > view_.number) {
      send(message.from, make(MessageKind::Ping));  // The sender answers with its view.
    } else if (takes_part()) {
      answer(message, now);
    }
  }

  void refused(const std::string& address, Time now) {
    admission_.remove(address);
    const auto member = std::ranges::find(view_.members, address, &Peer::address);
    if (address != kRendezvous && member != view_.members.end()) note_death(member->id, now);
  }

  void founder_died(int id, Time now) {
    if (view_.number < 0 && id >= 0 && id < std::ssize(view_.members)) note_death(id, now);
  }

  void tick(Time now) {
    if (is_over()) return;
    if (report_ && now - waiting_since_ > time_limit()) return give_up(now);
    if (!takes_part()) return ask_to_join(now);
    if (!recovery_) return ping_while_world_starts();
    if (view_.number < 0) send_(kRendezvous, make_hello(now));
    const Time limit = view_.number < 0 ? limits_.silence : limits_.patience;
    if (!recovery_->leader && now - recovery_->leader_heard > limit) return replace_leader(now);
    take_part_in_round(now);
  }

  std::optional<std::vector<int>> why_generation_ended() const {
    std::vector<int> dead;
    for (const Peer& member : view_.members) {
      if (dead_.contains(member.id)) dead.push_back(member.id);
    }
    if (is_over() || recovery_ || !dead.empty()) return dead;
    return std::nullopt;
  }

  bool has_newcomers(Time now) const {
    return std::ssize(view_.members) < sizes_.max_size.value_or(kMaxWorldSize) &&
           !admission_.waiting(now).empty();
  }

 private:
  /// This process's part in choosing the successor of `view_`.
  struct Recovery {
    Time since;
    std::int64_t round = -1;  // It accepts nothing of an earlier round.
    Time leader_heard{};
    std::optional<View> accepted;
    std::int64_t accepted_round = -1;
    std::optional<Leader> leader;  // It is set if this process leads the round.
  };

  bool is_over() const { return decision_ && decision_->kind != Decision::Kind::Next; }

  Message make(MessageKind kind) const {
    Message message{.kind = kind, .from = self_, .number = view_.number};
    if (recovery_) message.round = recovery_->round;
    return message;
  }

  Message make_status(Time now) const {
    Message status = make(MessageKind::Status);
    status.report = report_;
    status.waited = now - waiting_since_;
    if (!recovery_) return status;
    status.view = recovery_->accepted;
    status.accepted_round = recovery_->accepted_round;
    return status;
  }

  Message make_hello(Time now) const {
    Message hello = make_status(now);
    hello.kind = MessageKind::Hello;
    hello.settings = admission_.settings(/*of_founder=*/takes_part());
    return hello;
  }

  Message make_decided(const View& view) const {
    Message decided = make(MessageKind::Decided);
    decided.view = view;
    return decided;
  }

  Message make_end(Decision decision) const {
    Message message = make(MessageKind::End);
    message.end = std::move(decision);
    return message;
  }

  void send(const Peer& to, const Message& message) const {
    if (!to.address.empty() && to.address != self_.address) send_(to.address, message);
  }

  void send_to_members(const Message& message) const {
    for (const Peer& member : view_.members) {
      if (!dead_.contains(member.id)) send(member, message);
    }
  }

  // Joining.

  // Rank 0 admits newcomers. The others tell of a new generation if rank 0's host is lost.
  void ask_to_join(Time now) {
    if (!report_) return;
    const Message hello = make_hello(now);
    send_(kRendezvous, hello);
    if (view_.members.empty()) return;
    send(view_.members.front(), hello);
    send(view_.members[++requests_to_join_ % view_.members.size()], hello);
  }

  /// Returns whether the sender's config fits the job. A founder that does not fit ends the job,
  /// because nothing tells which of the two configs is meant. A newcomer is only refused.
  bool check_settings(const Message& hello, Time now) {
    const bool founds = view_.number < 0 && hello.from.id != kNewcomer;
    const std::optional<Decision> refusal = admission_.find_refusal(hello, founds, self_.id);
    if (!refusal) return true;
    send(hello.from, make_end(*refusal));
    if (founds && !refusal_) refusal_.emplace(*refusal, now);
    return false;
  }

  // Rounds.

  /// Handles a message whose sender is in this generation, or in an earlier one, or in none.
  void answer(const Message& message, Time now) {
    const bool is_hello = message.kind == MessageKind::Hello;
    if (is_hello && !check_settings(message, now)) return;
    const bool from_member = recognize(message.from);
    if (is_hello && !from_member && message.from.id == kNewcomer)
      admission_.add(message.from.address, now);
    if (message.number < view_.number) return send(message.from, make_decided(view_));
    if (!from_member) {
      if (is_hello) send(message.from, make(MessageKind::Ping));
      return;
    }
    if (message.kind == MessageKind::Ping) return;
    begin_recovery(now);
    // The founders are waited for from the start of the first of them.
    if (view_.number < 0 && recovery_)
      recovery_->since = std::min(recovery_->since, now - message.waited);
    if (is_hello) lead_founders(message, now);
    if (!is_over() && recovery_) follow_round(message, now);
  }

  void learn_address(const Peer& founder) {
    const auto member = std::ranges::find(view_.members, founder.id, &Peer::id);
    if (member != view_.members.end() && member->address.empty()) member->address = founder.address;
  }

  /// Returns whether the sender is a member.
  bool recognize(const Peer& sender) {
    learn_address(sender);
    const auto known = std::ranges::find(view_.members, sender.address, &Peer::address);
    if (known == view_.members.end()) return false;
    dead_.erase(known->id);
    return true;
  }

  void begin_recovery(Time now) {
    if (recovery_) return;
    recovery_.emplace(Recovery{.since = now});
    if (view_.number >= 0) replace_leader(now);
  }

  /// A founder's Hello shows that this process holds the rendezvous's port, so it takes the lead.
  void lead_founders(const Message& hello, Time now) {
    Recovery& recovery = recovery_.value();
    if (recovery.leader && hello.round <= recovery.round) return;
    std::int64_t round = std::max(recovery.round, hello.round) + 1;
    while (leader_of(round) != self_) ++round;
    enter_round(round, now);
  }

  const Peer& leader_of(std::int64_t round) const {
    return view_.members[round % std::ssize(view_.members)];
  }

  /// Returns whether the round's leader lives, as far as is known, and all members can reach it.
  bool can_lead(std::int64_t round) const {
    const int id = leader_of(round).id;
    return !dead_.contains(id) && (view_.number >= 0 || successors_.contains(id));
  }

  /// Moves to the next round that has such a leader, if there is one.
  void replace_leader(Time now) {
    const std::int64_t current = recovery_.value().round;
    for (std::int64_t round = current + 1; round <= current + std::ssize(view_.members); ++round) {
      if (can_lead(round)) return enter_round(round, now);
    }
  }

  void enter_round(std::int64_t round, Time now) {
    Recovery& recovery = recovery_.value();
    recovery.round = round;
    recovery.leader_heard = now;
    recovery.leader.reset();
    if (view_.number >= 0 && !can_lead(round)) return replace_leader(now);
    if (leader_of(round) == self_) recovery.leader.emplace(round, now);
    take_part_in_round(now);
  }

  void follow_round(const Message& message, Time now) {
    if (message.round > recovery_.value().round) enter_round(message.round, now);
    if (is_over() || !recovery_) return;
    Recovery& recovery = *recovery_;
    const bool from_leader =
        message.kind == MessageKind::Prepare || message.kind == MessageKind::Accept;
    if (message.round < recovery.round) {
      // The sender learns of the later round from either answer.
      if (recovery.leader) return send(message.from, make_request());
      if (from_leader) send(message.from, make_status(now));
    } else if (from_leader) {
      recovery.leader_heard = now;
      if (message.kind == MessageKind::Prepare) return learn_successors(message);
      recovery.accepted = message.view;
      recovery.accepted_round = message.round;
      send(message.from, make_status(now));
    } else if (recovery.leader) {
      recovery.leader->add(message, now);
      lead(now);
    }
  }

  /// Returns founders with known addresses, spread over the ranks so that they span several hosts.
  View choose_successors() const {
    std::vector<Peer> known = view_.members;
    std::erase_if(known, [&](const Peer& founder) {
      return founder.address.empty() || dead_.contains(founder.id);
    });
    View successors;
    const std::size_t step = (known.size() + kMostSuccessors - 1) / kMostSuccessors;
    for (std::size_t i = 0; i < known.size(); i += step) successors.members.push_back(known[i]);
    return successors;
  }

  void learn_successors(const Message& prepare) {
    if (!prepare.view) return;
    successors_.clear();
    for (const Peer& founder : prepare.view->members) {
      learn_address(founder);
      successors_.insert(founder.id);
    }
  }

  /// Sends this process's latest message of the round, again or for the first time.
  void take_part_in_round(Time now) {
    const Recovery& recovery = recovery_.value();
    if (recovery.leader) {
      send_to_members(make_request());
      lead(now);
    } else if (recovery.round >= 0) {
      send(leader_of(recovery.round), make_status(now));
    }
  }

  /// Returns what the leader asks of the members now.
  Message make_request() const {
    const std::optional<View>& proposal = recovery_.value().leader.value().proposal();
    Message request = make(proposal ? MessageKind::Accept : MessageKind::Prepare);
    request.view = proposal;
    if (!proposal && view_.number < 0) request.view = choose_successors();
    return request;
  }

  Leader::Context context(Time now) const {
    return {view_, dead_, sizes_, limits_, admission_.waiting(now), recovery_.value().since, now};
  }

  void lead(Time now) {
    if (refusal_) {
      // Founders that start a moment later learn of it too.
      if (now - refusal_->second >= limits_.patience) announce_end(refusal_->first, now);
      return;
    }
    Recovery& recovery = recovery_.value();
    Leader& leader = recovery.leader.value();
    leader.add(make_status(now), now);
    const Leader::Step step = leader.step(context(now));
    if (const auto* decision = std::get_if<Decision>(&step)) return announce_end(*decision, now);
    if (std::holds_alternative<Leader::Propose>(step)) {
      recovery.accepted = leader.proposal();
      recovery.accepted_round = recovery.round;
      take_part_in_round(now);
    } else if (std::holds_alternative<Leader::Chosen>(step)) {
      announce(View(leader.proposal().value()), now);
    }
  }

  void note_death(int id, Time now) {
    if (is_over() || id == self_.id || !dead_.insert(id).second) return;
    if (!takes_part()) {
      const auto is_dead = [&](const Peer& member) { return dead_.contains(member.id); };
      if (std::ranges::all_of(view_.members, is_dead))
        end({.kind = Decision::Kind::Failed, .reason = "the job ended before it let this one in"},
            now);
    } else if (recovery_ && recovery_->leader) {
      lead(now);
    } else if (recovery_ && recovery_->round >= 0 && leader_of(recovery_->round).id == id) {
      replace_leader(now);
    }
  }

  // Outcomes.

  void announce(const View& next, Time now) {
    const Message decided = make_decided(next);
    send_to_members(decided);
    for (const Peer& member : next.members) {
      if (std::ranges::find(view_.members, member) == view_.members.end()) send(member, decided);
    }
    install(next, now);
  }

  void install(const View& next, Time now) {
    const bool was_member = view_.number >= 0 && takes_part();
    view_ = next;
    recovery_.reset();
    for (const Peer& member : view_.members) admission_.remove(member.address);
    const auto own = std::ranges::find(view_.members, self_.address, &Peer::address);
    if (own != view_.members.end()) {
      self_.id = own->id;
      report_.reset();
      decision_ = Decision{.kind = Decision::Kind::Next, .view = view_};
      world_is_starting_ = true;
    } else if (was_member) {
      decision_ = Decision{
          .kind = Decision::Kind::Dropped,
          .reason = fmt::format("member {} was dropped: generation {} has started without it",
                                self_.id, view_.number)};
    } else {
      self_.id = kNewcomer;  // A founder that comes too late may still join.
      waiting_since_ = now;
      ask_to_join(now);
    }
  }

  // Each rank also pings the next, which so learns of the generation if its leader has frozen.
  void ping_while_world_starts() const {
    if (!world_is_starting_) return;
    const Message ping = make(MessageKind::Ping);
    const auto own = std::ranges::find(view_.members, self_);
    if (own == view_.members.begin()) return send_to_members(ping);
    send(view_.members.front(), ping);
    if (std::next(own) != view_.members.end()) send(*std::next(own), ping);
  }

  void announce_end(const Decision& decision, Time now) {
    send_to_members(make_end(decision));
    end(decision, now);
  }

  void end(const Decision& decision, Time now) {
    for (const std::string& address : admission_.waiting(now)) send_(address, make_end(decision));
    decision_ = decision;
  }

  /// Returns how long the process waits for the answer to its report. One that knows that the job
  /// is over waits only in order to tell the others.
  Time time_limit() const {
    if (!takes_part()) return limits_.timeout + limits_.silence;
    const Report::Kind kind = report_.value().kind;
    const bool knows_end = kind == Report::Kind::Finished || kind == Report::Kind::Failed;
    if (knows_end) return limits_.silence;
    // Up to half of the members may each lead a round in silence, before one of the quorum does.
    const Time silent_rounds =
        view_.number < 0 ? Time::zero() : std::ssize(view_.members) * limits_.patience;
    return limits_.timeout + 2 * limits_.silence + silent_rounds;
  }

  // It tells no other process, because the others may still find a quorum without this one.
  void give_up(Time now) {
    Decision decision{.kind = Decision::Kind::Failed};
    const std::string waited = format_duration(time_limit());
    if (report_.value().kind == Report::Kind::Finished) {
      decision.kind = Decision::Kind::Finished;
    } else if (!takes_part()) {
      decision.reason = fmt::format("no member of the job has answered for {}", waited);
    } else if (recovery_ && recovery_->leader && !recovery_->leader->proposal()) {
      decision.reason = recovery_->leader->why_no_quorum(context(now));
    } else {
      decision.reason =
          fmt::format("member {} has not reached enough other members within {}", self_.id, waited);
    }
    decision_ = std::move(decision);
  }

  MembershipLimits limits_;
  Config::Elastic sizes_;
  Admission admission_;
  Peer self_;
  Send send_;

  View view_;
  std::set<int> dead_;            // The ids of members whose processes have ended.
  std::optional<Report> report_;  // The program's, until it is answered.
  Time waiting_since_{};
  std::optional<Recovery> recovery_;
  std::optional<Decision> decision_;
  bool world_is_starting_ = false;
  std::set<int> successors_;  // The founders that their leader has named last.
  std::size_t requests_to_join_ = 0;
  std::optional<std::pair<Decision, Time>> refusal_;  // Of the first founder that did not fit.
};

Membership::Membership(const Config& config, Peer self, Send send)
    : state_(std::make_unique<State>(config, std::move(self), std::move(send))) {}
Membership::~Membership() = default;

void Membership::report(Report report, Time now) { state_->report(std::move(report), now); }
std::optional<Decision> Membership::decision() const { return state_->decision(); }
void Membership::world_started() { state_->world_started(); }
void Membership::receive(const Message& message, Time now) { state_->receive(message, now); }
void Membership::refused(const std::string& address, Time now) { state_->refused(address, now); }
void Membership::founder_died(int id, Time now) { state_->founder_died(id, now); }
void Membership::tick(Time now) { state_->tick(now); }
bool Membership::needs_ticks() const { return state_->needs_ticks(); }
Membership::Time Membership::patience() const { return state_->patience(); }
bool Membership::has_newcomers(Time now) const { return state_->has_newcomers(now); }
bool Membership::takes_part() const { return state_->takes_part(); }
std::optional<std::vector<int>> Membership::why_generation_ended() const {
  return state_->why_generation_ended();
}

}  // namespace rankwise::detail
