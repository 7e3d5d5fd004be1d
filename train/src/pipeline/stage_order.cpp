// Implements order_stage(). One dry run of the schedule finds a deadlock, and gives the passes the
// times by which the transfers are ordered.

#include "pipeline/stage_order.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <tuple>

namespace rankwise::train {
namespace {

constexpr std::int64_t kForwardTime = 4;
constexpr std::int64_t kTransferTime = 1;

std::string action_text(const Action& action, bool with_chunk) {
  return fmt::format("the {} pass of micro-batch {}{}", is_forward(action) ? "forward" : "backward",
                     action.micro_batch,
                     with_chunk ? fmt::format(" in chunk {}", action.chunk) : "");
}

/// Counts the passes that a chunk has run.
struct Progress {
  int forward = 0;
  int backward = 0;

  bool operator==(const Progress&) const = default;
};

/// Returns the progress of each chunk after a stage's actions. Refuses any that is out of order.
std::map<int, Progress> count_passes(const std::vector<Action>& actions, std::size_t stage,
                                     const detail::HelperCall& call) {
  std::map<int, Progress> chunks{{0, {}}};
  for (const Action& action : actions) {
    if (action.chunk < 0)
      call.refuse(fmt::format("in the schedule, stage {} has a chunk {}", stage, action.chunk));
    Progress& made = chunks[action.chunk];
    int& count = is_forward(action) ? made.forward : made.backward;
    if (action.micro_batch == count++ && made.backward <= made.forward) continue;
    call.refuse(
        fmt::format("in the schedule, stage {} makes {} out of order; it takes the micro-batches "
                    "from 0 up, each forward first",
                    stage, action_text(action, action.chunk > 0)));
  }
  return chunks;
}

/// Returns an order without actions. Refuses a schedule whose chunks differ in their passes.
detail::StageOrder sizes_of(const Schedule& schedule, const detail::HelperCall& call) {
  std::vector<std::map<int, Progress>> stages;
  int last_chunk = 0;
  for (const std::vector<Action>& actions : schedule) {
    stages.push_back(count_passes(actions, stages.size(), call));
    last_chunk = std::max(last_chunk, stages.back().rbegin()->first);
  }
  const Progress first = stages[0][0];
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    for (int chunk = 0; chunk <= last_chunk; ++chunk) {
      const Progress total = stages[stage][chunk];
      if (total == first && (total.backward == 0 || total.backward == total.forward) &&
          (total.forward > 0 || last_chunk == 0)) {
        continue;
      }
      call.refuse(fmt::format(
          "in the schedule, stage {} makes {} forward and {} backward passes{}; all stages make as "
          "many forward ones in each chunk, and as many backward ones or none",
          stage, total.forward, total.backward,
          last_chunk > 0 ? fmt::format(" in chunk {}", chunk) : ""));
    }
  }
  return {last_chunk + 1, first.forward, first.backward > 0};
}

/// Times a schedule as far as it can run. A forward pass needs the same micro-batch's forward pass
/// through the model's previous piece, and a backward pass needs that through the next piece.
class DryRun {
 public:
  /// Sorts all passes in an order in which they can run. Of those that end together, a sender comes
  /// before its receiver where that is possible.
  using Place = std::tuple<std::int64_t, bool, int>;

  DryRun(const Schedule& schedule, int chunks)
      : schedule_(schedule),
        stages_(static_cast<int>(schedule.size())),
        ends_(schedule.size() * chunks),
        made_(schedule.size()),
        clocks_(schedule.size()) {
    for (std::vector<int> worklist{0}; !worklist.empty();) {
      const int stage = worklist.back();
      worklist.pop_back();
      if (advance(stage))
        worklist.insert(worklist.end(),
                        {(stage + stages_ - 1) % stages_, (stage + 1) % stages_, stage});
    }
  }

  int piece_of(int stage, const Action& action) const { return action.chunk * stages_ + stage; }

  /// Returns the piece whose result the action needs, if there is one.
  std::optional<int> source_of(int stage, const Action& action) const {
    const int source = piece_of(stage, action) + (is_forward(action) ? -1 : 1);
    return source >= 0 && source < std::ssize(ends_) ? std::optional(source) : std::nullopt;
  }

  /// Returns the place of the action's pass and micro-batch in a piece.
  Place place_of(int piece, const Action& action) const {
    const int stage = piece % stages_;
    return {ends_of(piece, action)[action.micro_batch], !is_forward(action),
            is_forward(action) ? stage : -stage};
  }

  /// Describes a cycle of stages that wait for each other. It is empty if all have finished.
  std::string deadlock() const {
    int stage = 0;
    while (stage < stages_ && next_of(stage) == nullptr) ++stage;
    if (stage == stages_) return "";
    std::vector<int> cycle;
    for (; std::ranges::count(cycle, stage) == 0;
         stage = *source_of(stage, *next_of(stage)) % stages_)
      cycle.push_back(stage);
    cycle.erase(cycle.begin(), std::ranges::find(cycle, stage));
    std::ranges::sort(cycle);
    std::vector<std::string> passes;
    passes.reserve(cycle.size());
    for (const int waiting : cycle)
      passes.push_back(action_text(*next_of(waiting), std::ssize(ends_) > stages_));
    return fmt::format("stage{} {} would wait for {}, before {}", cycle.size() > 1 ? "s" : "",
                       fmt::join(cycle, " and "), cycle.size() > 1 ? "each other" : "itself",
                       fmt::join(passes, " and "));
  }

 private:
  const Action* next_of(int stage) const {
    return made_[stage] < schedule_[stage].size() ? &schedule_[stage][made_[stage]] : nullptr;
  }

  const std::vector<std::int64_t>& ends_of(int piece, const Action& action) const {
    return ends_[piece][is_forward(action) ? 0 : 1];
  }

  /// Runs the stage's next pass, and returns true, if it can.
  bool advance(int stage) {
    const Action* action = next_of(stage);
    if (action == nullptr) return false;
    std::int64_t& clock = clocks_[stage];
    if (const std::optional<int> source = source_of(stage, *action)) {
      const std::vector<std::int64_t>& ends = ends_of(*source, *action);
      if (std::ssize(ends) <= action->micro_batch) return false;
      clock = std::max(clock, ends[action->micro_batch] + kTransferTime);
    }
    clock += is_forward(*action) ? kForwardTime : 2 * kForwardTime;
    ends_[piece_of(stage, *action)][is_forward(*action) ? 0 : 1].push_back(clock);
    ++made_[stage];
    return true;
  }

  const Schedule& schedule_;
  int stages_;
  // For each piece of the model, the ends of its forward passes and of its backward passes.
  std::vector<std::array<std::vector<std::int64_t>, 2>> ends_;
  std::vector<std::size_t> made_;  // Each stage's number of finished passes.
  std::vector<std::int64_t> clocks_;
};

}  // namespace

detail::StageOrder order_stage(const Schedule& schedule, const detail::HelperCall& call) {
  if (std::ssize(schedule) != call.group.size()) {
    call.refuse(fmt::format("in the schedule, it has {} stages, but the group {} members",
                            schedule.size(), call.group.size()));
  }
  detail::StageOrder order = sizes_of(schedule, call);
  const DryRun dry_run(schedule, order.chunks);
  if (const std::string deadlock = dry_run.deadlock(); !deadlock.empty())
    call.refuse("in the schedule, " + deadlock);

  const int stage = call.group.rank();
  order.actions = schedule[stage];
  std::map<DryRun::Place, Action> expected;
  for (const Action& action : order.actions) {
    const std::optional<int> source = dry_run.source_of(stage, action);
    if (source && schedule.size() > 1) expected.emplace(dry_run.place_of(*source, action), action);
  }
  auto next = expected.begin();
  for (const Action& action : order.actions) {
    std::vector<Action>& receives = order.receives.emplace_back();
    const DryRun::Place place = dry_run.place_of(dry_run.piece_of(stage, action), action);
    for (; next != expected.end() && next->first < place; ++next) receives.push_back(next->second);
  }
  return order;
}

}  // namespace rankwise::train
