// Runs an elastic job under seeded random faults, and checks what run_elastic() and commit()
// guarantee. RANKWISE_SCHEDULES=COUNT or COUNT,FIRST_SEED chooses the schedules.

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <set>

#include "counting_job.hpp"
#include "rankwise/detail/config/config_support.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("elastic");

constexpr int kScheduledSteps = 5;

class ScheduleGenerator {
 public:
  explicit ScheduleGenerator(std::uint64_t seed) : seed_(seed), random_(seed) {}

  Config draw() {
    const int size = 1 + below(8);
    Config config = elastic_world(size, {});
    config.seed = seed_;
    config.timeout = one_of<std::chrono::nanoseconds>({2s, 2s, 2s, 1s, 20s});
    config.sim.jitter = below(2);
    if (below(4) == 0) config.device = "virtual";
    if (below(3) == 0) config.elastic->min_size = 1 + below(size);
    if (below(3) == 0) config.elastic->max_size = size + below(2);
    ids_ = size;
    for (int count = 1 + below(5); count > 0; --count) config.sim.faults.push_back(draw_fault());
    return config;
  }

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }
  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[below(static_cast<int>(values.size()))];
  }

  Fault draw_fault() {
    using enum Fault::Kind;
    Fault fault{
        .kind = one_of({Crash, Crash, Crash, Restart, Restart, Restart, Stall, Stall, Partition,
                        Partition, CutLink, SlowLink, SlowRank, FlipBit, Preempt}),
        .rank = below(3) == 0 ? 0 : below(ids_)};
    const int trigger = below(10);
    if (trigger < 4) fault.at_call = 1 + below(16);
    if (trigger >= 4 && trigger < 7) fault.at_message = 1 + below(one_of({6, 15, 60}));
    if (trigger >= 7 && trigger < 9) fault.at_time = 1ms * below(one_of({2000, 8000}));
    if (fault.kind != Crash && fault.kind != FlipBit && fault.kind != Preempt && below(3) > 0)
      fault.duration = 1ms * below(one_of({50, 3000, 10'000}));
    if (fault.kind == SlowRank) fault.factor = one_of({1.2, 5.0, 50.0});
    if (fault.kind == SlowLink) fault.factor = one_of({1.2, 300.0, 1e4});
    const int other = below(ids_);
    if ((fault.kind == CutLink || fault.kind == SlowLink) && other != fault.rank)
      fault.peer = other;
    for (int id = 0; fault.kind == Partition && id < ids_; ++id) {
      if (id != fault.rank && below(3) == 0) fault.side.push_back(id);
    }
    if (fault.kind == Restart) ++ids_;
    return fault;
  }

  std::uint64_t seed_;
  std::mt19937_64 random_;
  int ids_ = 0;
};

/// Runs one schedule. Each check throws a std::logic_error that says what is wrong.
class ScheduleRun {
 public:
  explicit ScheduleRun(const Config& config) : job(config, kScheduledSteps), config_(config) {
    for (int id = 0; id < config.world_size; ++id) founders_.push_back(id);
    try {
      job.run();
      outcome = "finished";
    } catch (const CountingJob::StateLost&) {
      outcome = "only newcomers left";
    } catch (const PeerError& error) {
      outcome = "too few left";
      reason = error.what();
    } catch (const TimeoutError& error) {
      // A rank may come so late that its call is under way at the timeout. Nobody is lost then.
      if (!error.ranks().empty() || std::ranges::none_of(config.sim.faults, can_drop)) throw;
      outcome = "timeout that blames no rank";
    }
  }

  void check() const {
    check_worlds();
    check_steps();
    if (outcome == "too few left") check_that_it_had_to_end();
  }

  CountingJob job;
  std::string outcome;
  std::string reason;

 private:
  using Ids = std::vector<int>;

  static void require(bool holds, const std::string& what) {
    if (!holds) throw std::logic_error(what);
  }
  static bool has(const Ids& ids, int id) { return std::ranges::count(ids, id) > 0; }
  static bool is_quorum(const Ids& part, const Ids& whole, std::size_t size) {
    return 2 * part.size() > size || (2 * part.size() == size && has(part, whole.front()));
  }

  /// Returns whether the fault can delay a member for long enough that it is dropped.
  static bool can_drop(const Fault& fault) {
    return fault.kind != Fault::Kind::Crash && fault.kind != Fault::Kind::Restart &&
           fault.kind != Fault::Kind::FlipBit && fault.kind != Fault::Kind::Preempt &&
           fault.factor.value_or(2) >= 2 && fault.duration.value_or(1s) >= 50ms;
  }
  /// A fault on all links of a rank puts that rank alone on one side.
  static bool divides(const Fault& fault) {
    return can_drop(fault) && !fault.peer && fault.kind != Fault::Kind::Stall &&
           fault.kind != Fault::Kind::SlowRank;
  }
  bool is_delayed(int id) const {
    return std::ranges::any_of(config_.sim.faults, [&](const Fault& fault) {
      return can_drop(fault) && !divides(fault) && (fault.rank == id || fault.peer == id);
    });
  }
  bool is_hit(int id) const { return has(job.crashed, id) || is_delayed(id); }
  /// Returns on which side of each division of the network the member is.
  std::vector<bool> sides_of(int id) const {
    std::vector<bool> sides;
    for (const Fault& fault : config_.sim.faults) {
      if (divides(fault)) sides.push_back(fault.rank == id || has(fault.side, id));
    }
    return sides;
  }

  /// Returns the members that no fault has hit and that can reach each other, if they are a quorum.
  /// Newcomers may have joined a later generation whose world never started.
  Ids sound_quorum_of(const Ids& members, bool are_founders) const {
    const auto restarts =
        std::ranges::count(config_.sim.faults, Fault::Kind::Restart, &Fault::kind);
    const std::size_t size = std::min<std::size_t>(members.size() + (are_founders ? 0 : restarts),
                                                   config_.elastic->max_size.value_or(99));
    std::map<std::vector<bool>, Ids> sound;
    for (const int id : members) {
      if (!is_hit(id)) sound[sides_of(id)].push_back(id);
    }
    for (const auto& [sides, ids] : sound) {
      // The founders meet only through the lowest that lives, so they must be able to reach it.
      bool can_meet = true;
      for (int id = 0; are_founders && id < ids.front(); ++id)
        can_meet = can_meet && !is_delayed(id) && sides_of(id) == sides;
      if (can_meet && is_quorum(ids, members, size)) return ids;
    }
    return {};
  }

  void check_worlds() const {
    Ids before = founders_;
    int number_before = -1;
    int highest_id = before.back();
    CountingJob::Time busy_until{};
    for (const auto& [number, by_id] : job.visits) {
      const CountingJob::Visit& first = by_id.begin()->second;
      const Ids& members = first.members;
      require(by_id.size() == members.size(), "a member has not come to its world");
      require(first.start >= busy_until, "a world has started beside another");
      for (const auto& [id, visit] : by_id) {
        require(visit.members == members && visit.start == first.start, "a number has two worlds");
        busy_until = std::max({busy_until, visit.start, visit.last_commit});
      }
      require(std::ssize(members) >= config_.elastic->min_size, "a world is too small");
      require(std::ssize(members) <= config_.elastic->max_size.value_or(99),
              "a world is too large");

      Ids survivors = before;
      std::erase_if(survivors, [&](int id) { return !has(members, id); });
      require(std::equal(survivors.begin(), survivors.end(), members.begin()), "the order is lost");
      for (std::size_t rank = survivors.size(); rank < members.size(); ++rank)
        require(std::exchange(highest_id, members[rank]) < members[rank], "an id is used again");
      // The quorum of a generation whose world never started is unknown here.
      require(number > number_before + 1 || is_quorum(survivors, before, before.size()),
              "a generation has no quorum");
      for (const int id : sound_quorum_of(before, number_before < 0))
        require(has(members, id) || !sides_of(id).empty(), "a sound member is dropped");
      before = members;
      number_before = number;
    }
  }

  void check_steps() const {
    std::int64_t committed = 0;  // By any member, even a lost one.
    for (const auto& [number, by_id] : job.visits) {
      const std::int64_t at_start = committed;
      for (const auto& [id, visit] : by_id) {
        require(!visit.before || visit.before->steps == at_start, "a step is lost or repeated");
        if (!visit.after) continue;
        require(visit.after == CountingJob::expected(visit.after->steps), "a state is wrong");
        committed = std::max(committed, visit.after->steps);
      }
    }
    if (outcome != "finished") return;
    for (const auto& [id, visit] : job.visits.rbegin()->second)
      require(visit.finished && visit.after.value().steps == kScheduledSteps, "it has ended early");
  }

  void check_that_it_had_to_end() const {
    const Ids last = job.visits.empty() ? founders_ : job.last_visit().members;
    require(std::ssize(sound_quorum_of(last, job.visits.empty())) < config_.elastic->min_size,
            "the job could have gone on: " + reason);
  }

  Config config_;
  Ids founders_;
};

TEST_CASE("random faults leave one world at a time, and lose no step") {
  const char* wanted = std::getenv("RANKWISE_SCHEDULES");
  const std::string text = wanted != nullptr ? wanted : "300";
  const std::uint64_t count = std::stoull(text);
  const std::size_t comma = text.find(',');
  const std::uint64_t first = comma == std::string::npos ? 0 : std::stoull(text.substr(comma + 1));
  std::map<std::string, std::uint64_t> totals;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    const Config config = ScheduleGenerator(seed).draw();
    try {
      const ScheduleRun run(config);
      run.check();
      ++totals[run.outcome];
      totals["worlds"] += run.job.visits.size();
      totals["crashes"] += run.job.crashed.size();
      if (!run.job.visits.empty() && run.job.last_visit().members.back() >= config.world_size)
        ++totals["jobs that end with a newcomer"];
      if (seed % 10 != 0) continue;
      const ScheduleRun again(config);
      if (again.job.visits != run.job.visits || again.job.crashed != run.job.crashed ||
          again.reason != run.reason)
        throw std::logic_error("a second run differs");
    } catch (const std::exception& error) {
      FAIL_CHECK(fmt::format("seed {}: {}\n{}", seed, error.what(), detail::brief_json(config)));
    }
  }
  if (wanted != nullptr) {
    for (const auto& [what, total] : totals) fmt::print("{}: {}\n", what, total);
  }
  if (count < 300) return;
  CHECK(totals["finished"] > count / 2);
  CHECK(totals["timeout that blames no rank"] < count / 100);
  CHECK(totals["too few left"] > count / 20);
  CHECK(totals["jobs that end with a newcomer"] > count / 20);
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
