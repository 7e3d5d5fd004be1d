// Declares Leader, the part of the membership protocol that leads one round of Paxos. It collects
// the members' answers, and works out what the next generation should be. It sends nothing itself.
// Only membership.cpp uses it.

#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <set>
#include <variant>

#include "rankwise/config.hpp"
#include "rankwise/detail/membership/messages.hpp"

namespace rankwise::detail {

/// How long the protocol waits for whom.
struct MembershipLimits {
  using Time = std::chrono::nanoseconds;

  explicit MembershipLimits(const Config& config);

  Time timeout;   ///< For a founder to start, and for a program to leave its failed world.
  Time patience;  ///< For a silent leader, and for a member that the world's error blames.
  Time silence;   ///< For any other member that does not answer.
};

class Leader {
 public:
  using Time = MembershipLimits::Time;

  /// What the leading process knows besides the answers.
  struct Context {
    const View& view;
    const std::set<int>& dead;
    const Config::Elastic& sizes;
    const MembershipLimits& limits;
    std::vector<std::string> newcomers;  ///< The addresses of those that wait.
    Time since;                          ///< When it learned that the generation has ended.
    Time now;
  };

  struct Wait {};
  struct Propose {};
  struct Chosen {};
  /// The next thing to do. A Decision ends the job.
  using Step = std::variant<Wait, Propose, Chosen, Decision>;

  Leader(std::int64_t round, Time now) : round_(round), began_(now) {}

  /// Takes a member's Status of this round. An older one may arrive after a newer one.
  void add(const MembershipMessage& status, Time now);
  /// It returns Propose at most once, and Chosen when a quorum has accepted that proposal.
  Step step(const Context& context);
  const std::optional<View>& proposal() const { return proposal_; }
  /// Says which members are missing for a quorum.
  std::string why_no_quorum(const Context& context) const;

 private:
  struct Answer {
    std::optional<Report> report;
    std::optional<View> accepted;
    std::int64_t accepted_round = -1;
    Time heard{};
  };

  std::optional<Decision> find_end() const;
  const View* latest_accepted() const;
  /// Returns how many reports blame each member.
  std::map<int, int> count_blames() const;
  bool awaits(int id, bool blamed, const Context& context) const;
  /// Returns the living members that have left their world.
  std::set<int> survivors(const Context& context) const;
  Step choose_members(const Context& context);
  View make_view(const std::set<int>& ids, bool admits, const Context& context) const;

  std::int64_t round_;
  Time began_;
  std::map<int, Answer> answers_;  // By the member's id.
  std::optional<View> proposal_;
};

}  // namespace rankwise::detail
