// A small elastic program for the tests of this folder, which records what each member saw.

#pragma once

#include <map>
#include <mutex>
#include <stdexcept>

#include "testing.hpp"

namespace rankwise::test {

using MemberLists = std::vector<std::vector<int>>;

/// Each step sums eight samples, however many ranks share them, and commits that to a hash.
class CountingJob {
 public:
  using Time = std::chrono::nanoseconds;
  static constexpr Time kStepTime = 300ms;

  struct State {
    std::int64_t steps = 0;
    std::int64_t hash = 0;

    void add(std::int64_t sum) {
      ++steps;
      hash = (hash * 31 + sum) % 1'000'003;
    }
    bool operator==(const State&) const = default;
  };
  /// What one member did in one world.
  struct Visit {
    std::vector<int> members;
    Time start{};
    Time last_commit{};
    std::optional<State> before;  ///< It is empty for a newcomer.
    std::optional<State> after;
    bool finished = false;

    bool operator==(const Visit&) const = default;
  };
  /// All members that had the state were lost before they could hand it to the newcomers.
  struct StateLost : Error {
    StateLost() : Error("only newcomers are left", {}) {}
  };

  CountingJob(Config config, int steps) : config_(std::move(config)), steps_(steps) {
    config_.sim.on_crash = [this, other = config_.sim.on_crash](int id) {
      crashed.push_back(id);
      if (other) other(id);
    };
  }

  void run() {
    run_elastic(config_, [this](ProcessGroup& world, const Generation& generation) {
      run_member(world, generation);
    });
  }

  static State expected(std::int64_t steps) {
    State state;
    while (state.steps < steps) state.add(sum_of(state.steps, 0, 1));
    return state;
  }
  /// Returns the members of each world, in order.
  MemberLists worlds() const {
    MemberLists all;
    for (const auto& [number, by_id] : visits) all.push_back(by_id.begin()->second.members);
    return all;
  }
  const Visit& last_visit() const { return visits.rbegin()->second.begin()->second; }

  std::map<int, std::map<int, Visit>> visits;  ///< By the generation's number and the member's id.
  std::vector<int> crashed;

 private:
  static std::int64_t sum_of(std::int64_t step, int rank, int size) {
    std::int64_t sum = 0;
    for (std::int64_t sample = rank; sample < 8; sample += size) sum += (step + 2) * (sample + 1);
    return sum;
  }

  Visit& begin_visit(const ProcessGroup& world, const Generation& generation) {
    const std::scoped_lock lock(mutex_);
    const int id = generation.members.at(world.rank());
    std::optional<State> state;
    if (id < config_.world_size) state.emplace();
    for (const auto& [number, by_id] : visits) {
      if (by_id.contains(id)) state = by_id.at(id).after;
    }
    return visits[generation.number][id] = {generation.members, world.now(), {}, state, state};
  }

  // The first element of each tensor is unused, so that the fault flip_bit changes no result.
  void run_member(ProcessGroup& world, const Generation& generation) {
    if (generation.number > 100) throw std::logic_error("the generations do not end");
    Visit& visit = begin_visit(world, generation);
    std::optional<State>& state = visit.after;
    const State own = state.value_or(State{-1, -1});
    const Tensor newest = tensor<std::int64_t>({0, own.steps, own.hash});
    world.allreduce(newest, ReduceOp::Max);
    const std::vector values = newest.to_vector<std::int64_t>();
    if (values[1] < 0) throw StateLost();
    if (!state) state = {values[1], values[2]};

    while (state->steps < steps_) {
      world.elapse(kStepTime);
      const Tensor sum = tensor<std::int64_t>({0, sum_of(state->steps, world.rank(), world.size())})
                             .to(world.device());
      world.allreduce(sum);
      commit(world, [&] { state->add(sum.to_vector<std::int64_t>()[1]); });
      visit.last_commit = world.now();
      admit_newcomers(world);
    }
    visit.finished = true;
  }

  Config config_;
  int steps_;
  std::mutex mutex_;
};

inline Config elastic_world(int size, std::vector<Fault> faults, Config::Elastic sizes = {}) {
  Config config = slow_cluster(size);
  config.timeout = 2s;
  config.elastic = sizes;
  config.sim.faults = std::move(faults);
  return config;
}

}  // namespace rankwise::test
