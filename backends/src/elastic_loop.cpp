// Implements elastic_loop.hpp.

#include "elastic_loop.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "close_at_exit.hpp"
#include "rank_main.hpp"
#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/helpers/preempted.hpp"
#include "rankwise/detail/membership/generation.hpp"
#include "rankwise/preemption.hpp"

namespace rankwise::detail {
namespace {

Generation generation_of(const View& view) {
  Generation generation{.number = view.number};
  for (const Peer& member : view.members) generation.members.push_back(member.id);
  return generation;
}

std::string preemption_of(const std::exception_ptr& preempted) {
  try {
    if (preempted) std::rethrow_exception(preempted);
    return "";
  } catch (const Preempted& thrown) {
    return thrown.what();
  }
}

class MemberLoop {
 public:
  MemberLoop(MembershipClient& client, const ElasticMain& rank_main)
      : member_(client), rank_main_(rank_main) {}

  MemberResult run() {
    Decision decision = member_.client().decide({.kind = Report::Kind::Start});
    while (decision.kind == Decision::Kind::Next) {
      previous_ = member_.view();
      member_.enter(decision.view);
      run_generation();
      if (result_.forked) return result_;
      decision = member_.leave(result_.error, preemption_of(result_.preempted));
    }
    return conclude(decision);
  }

 private:
  void run_generation() {
    const Generation generation = generation_of(member_.view());
    const bool is_newcomer = result_.generation < 0 && generation.number > 0;
    member_.is_newcomer |= is_newcomer;
    result_.generation = generation.number;
    result_.preempted = nullptr;
    std::shared_ptr<Rank> rank;
    try {
      rank = member_.client().connect();
    } catch (...) {
      // A newcomer that cannot start, as for lack of a GPU, only leaves the job.
      if (is_newcomer && !holds<MembershipChange>(std::current_exception())) throw;
      if (!result_.is_own) result_.error = blame_newcomers(std::current_exception(), generation);
      return;
    }
    result_.id = generation.members[rank->identity().rank];
    announce(*rank, generation);
    if (rank->simulated() && generation.members.size() == 1) finish_at_exit(rank);

    rank->helper_state().elastic_member = &member_;
    const auto rank_main = [&](ProcessGroup& world) {
      // The function threw after a commit() had already agreed on this generation. Throwing the
      // same exception here ends the job.
      if (result_.is_own) std::rethrow_exception(result_.error);
      rank_main_(world, generation);
    };
    const RankResult ended = run_rank_main(*rank, rank_main, [] {});
    rank->helper_state().elastic_member = nullptr;

    // A loss does not hide an exception of the program's own.
    result_.is_own = ended.is_own || (holds<MembershipChange>(ended.cause) && ended.thrown &&
                                      !holds<PeerError>(ended.thrown));
    result_.error = result_.is_own ? ended.thrown : ended.cause;
    result_.forked = rank->forked();
    result_.preempted = ended.preempted;
  }

  /// The other members have started a world before, so a failure to start this one is the loss of
  /// its newcomers, if it has any. For example, one of them has another version of NCCL.
  std::exception_ptr blame_newcomers(const std::exception_ptr& error,
                                     const Generation& generation) const {
    std::vector<int> ranks;
    for (int rank = 0; generation.number > 0 && rank < std::ssize(generation.members); ++rank) {
      if (generation.members[rank] >= previous_.next_id) ranks.push_back(rank);
    }
    if (ranks.empty() || holds<MembershipChange>(error) || !holds<Error>(error)) return error;
    return std::make_exception_ptr(MembershipChange(
        fmt::format("{} could not join: {}", format_ranks(ranks), text_of(error)), ranks));
  }

  /// Prints a line on rank 0 when a real job has lost or gained members. The simulator prints none,
  /// because its config has asked for the change.
  void announce(const Rank& rank, const Generation& generation) const {
    const bool has_all_founders =
        generation.number == 0 && std::ssize(generation.members) == member_.view().next_id;
    if (rank.simulated() || rank.identity().rank != 0 || has_all_founders) return;
    std::vector<int> lost = generation_of(previous_).members;
    std::erase_if(lost, [&](int id) { return std::ranges::count(generation.members, id) > 0; });
    std::string text = fmt::format("rankwise: generation {} has {}", generation.number,
                                   format_members(generation.members));
    if (!lost.empty()) text += fmt::format(", without {}", format_members(lost));
    if (result_.error && !result_.is_own) text += ", after this: " + text_of(result_.error);
    std::fputs((text + '\n').c_str(), stderr);
  }

  MemberResult conclude(const Decision& decision) {
    result_.kind = decision.kind;
    const bool has_finished = result_.generation >= 0 && !result_.error;
    if (has_finished || (decision.kind == Decision::Kind::Finished && !result_.is_own)) {
      result_.kind = Decision::Kind::Finished;
      result_.error = nullptr;
      if (!has_finished && !result_.preempted && !decision.preemption.empty())
        result_.preempted = make_preempted(decision.preemption);
    } else if (result_.error && !holds<MembershipChange>(result_.error)) {
      if (decision.kind == Decision::Kind::Finished) result_.kind = Decision::Kind::Failed;
    } else {
      result_.error = final_error(decision);
    }
    return result_;
  }

  /// Returns the error for a job that this member did not end itself.
  std::exception_ptr final_error(const Decision& decision) const {
    if (decision.bad_config) return std::make_exception_ptr(ConfigError(decision.reason));
    if (!result_.error) {
      return std::make_exception_ptr(
          MembershipChange("this process cannot take part in the job: " + decision.reason));
    }
    try {
      std::rethrow_exception(result_.error);
    } catch (const Error& loss) {
      return std::make_exception_ptr(MembershipChange(
          fmt::format("{}\nnote: {}", loss.what(), decision.reason), loss.ranks()));
    }
  }

  ElasticMember member_;
  const ElasticMain& rank_main_;
  View previous_;  // The generation before the current one.
  MemberResult result_;
};

}  // namespace

void require_size_within_limits(const Config& job) {
  const int size = job.world_size.value();
  const Config::Elastic& limits = job.elastic.value();
  if (size >= limits.min_size && size <= limits.max_size.value_or(size)) return;
  throw ConfigError(
      fmt::format("the job starts with a world of {}, but \"elastic.{}\" is {}", size,
                  size < limits.min_size ? "min_size" : "max_size",
                  size < limits.min_size ? limits.min_size : limits.max_size.value_or(size)));
}

MemberResult run_member(MembershipClient& client, const ElasticMain& rank_main) {
  return MemberLoop(client, rank_main).run();
}

}  // namespace rankwise::detail
