// Trains under run_elastic() on the simulator, while ranks crash, freeze and join at one call after
// another. Every job must end with the bits of one rank that nothing has disturbed. The tests take
// a sample of the calls, unless the environment has RANKWISE_EVERY_CALL.

#include <cstdlib>
#include <mutex>

#include "scratch.hpp"
#include "train/elastic/elastic_model.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("elastic");

constexpr int kElasticSteps = 3;

bool every_call() { return std::getenv("RANKWISE_EVERY_CALL") != nullptr; }

struct LossyJob {
  int size = 3;
  ElasticLayout layout;
  bool saves = false;
  std::string backend = "sim";
};

/// What rank 0 of the last generation has seen.
struct JobOutcome {
  Generation generation;
  std::int64_t first_step = 0;
  bool went_back = false;
  std::vector<double> result;
};

JobOutcome train_through(const LossyJob& job, std::vector<Fault> faults) {
  const Scratch scratch;
  Config config = world_of(job.backend, job.size);
  config.sim.faults = std::move(faults);
  config.sim.strict = true;
  JobOutcome outcome;
  std::mutex mutex;
  run_elastic(config, [&](ProcessGroup& world, const Generation& generation) {
    std::optional<ElasticModel> model;
    if (const auto group = train::without_spares(world, std::max(job.layout.shard_size, 1)))
      model.emplace(*group, job.layout);
    const train::State state = model ? model->state() : train::State();
    train::Checkpoints checkpoints(world, scratch / "run");
    train::ElasticState elastic(world, state, job.saves ? &checkpoints : nullptr);
    const std::int64_t first_step = elastic.step();
    while (elastic.step() < kElasticSteps) {
      admit_newcomers(world);
      if (model) model->compute_gradients();
      elastic.commit([&] {
        if (model) model->update();
      });
      if (job.saves && elastic.step() % 2 == 1) checkpoints.start_save(elastic.step(), state);
    }
    JobOutcome own{generation, first_step, elastic.went_back(),
                   model ? model->result() : std::vector<double>()};
    const std::scoped_lock lock(mutex);
    if (world.rank() == 0 && generation.number >= outcome.generation.number) outcome = own;
  });
  return outcome;
}

/// Injects `fault` at every `stride`-th call from its own on, until it no longer fires. Returns in
/// how many of those jobs the run went back.
int sweep_calls(const LossyJob& job, Fault fault, int stride,
                const std::vector<Fault>& earlier = {}) {
  const std::vector expected = undisturbed_result(kElasticSteps, job.layout.dtype);
  int went_back = 0;
  for (int fired = 0;; ++fired, *fault.at_call += every_call() ? 1 : stride) {
    INFO("member " << fault.rank << ", call " << *fault.at_call << ", ZeRO " << job.layout.zero);
    std::vector faults = earlier;
    faults.push_back(fault);
    const JobOutcome outcome = train_through(job, faults);
    REQUIRE(outcome.result == expected);
    went_back += outcome.went_back ? 1 : 0;
    if (std::ranges::count(outcome.generation.members, fault.rank) == 0) continue;
    CHECK(fired > 0);
    return went_back;
  }
}

/// Does that for each member. Between them, they get a fault at every `stride`-th call.
int sweep_members(const LossyJob& job, int stride, Fault::Kind kind = Fault::Kind::Crash) {
  int went_back = 0;
  for (int member = 0; member < job.size; ++member) {
    const int first = every_call() ? 1 : 1 + member * stride;
    went_back += sweep_calls(job, {kind, member, first}, stride * job.size);
  }
  return went_back;
}

Fault crash_in_second_step(const LossyJob& job, int member) {
  Fault fault{.rank = member, .at_call = 1};
  while (train_through(job, {fault}).first_step == 0) {
    *fault.at_call += 4;
    REQUIRE(*fault.at_call < 200);
  }
  return fault;
}

TEST_CASE("replicas lose no step, whichever rank crashes") { CHECK(sweep_members({}, 1) == 0); }

TEST_CASE("lost shards come from another replica, and surplus ranks become spares") {
  for (const int zero : {1, 2, 3}) CHECK(sweep_members({.size = 4, .layout = {zero, 2}}, 7) == 0);
}

TEST_CASE("lost shards come from the last checkpoint, or else from the start") {
  CHECK(sweep_members({.layout = {3}, .saves = true}, 11) > 0);
  CHECK(sweep_members({.layout = {1}}, 11) > 0);
}

// Member 0 crashes in the second step, so each survivor of the sharded job gets another shard.
TEST_CASE("a second crash during the restore loses nothing") {
  for (const LossyJob& job : {LossyJob{.size = 4}, LossyJob{.size = 4, .layout = {3, 2}}}) {
    const Fault first = crash_in_second_step(job, 0);
    CHECK(sweep_calls(job, {.rank = 3, .at_call = *first.at_call + 8}, 3, {first}) == 0);
  }
}

TEST_CASE("a newcomer gets the state from its peers") {
  const LossyJob job{.layout = {.dtype = DType::BFloat16}};
  CHECK(sweep_members(job, 5, Fault::Kind::Restart) == 0);
  Fault restart = crash_in_second_step(job, 1);
  restart.kind = Fault::Kind::Restart;
  const JobOutcome outcome = train_through(job, {restart});
  CHECK(outcome.generation.members == std::vector{0, 2, 3});
  CHECK(outcome.first_step > 0);
}

TEST_CASE("a frozen rank 0 loses the folder's lock") {
  CHECK(sweep_calls({.saves = true}, {Fault::Kind::Stall, 0, 1}, 17) == 0);
}

TEST_CASE("virtual GPUs lose no step") {
  CHECK(sweep_members({.layout = {.dtype = DType::BFloat16}, .backend = "sim-virtual"}, 3) == 0);
  CHECK(sweep_members({.size = 4, .layout = {3, 2}, .backend = "sim-virtual"}, 7) == 0);
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
