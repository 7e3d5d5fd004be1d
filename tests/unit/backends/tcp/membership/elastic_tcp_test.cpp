// These tests run elastic jobs over loopback. Each member is a thread with a rank of its own, so it
// finds the others as a process would. A thread cannot be killed, so members are lost by hanging.
// tests/programs has the tests with killed processes.

#include <atomic>
#include <latch>

#include "backends/tcp/tcp_job.hpp"
#include "control/coordinator.hpp"
#include "socket/failure.hpp"
#include "socket/message.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("tcp");

struct ElasticJob : ReservedPort {
  ElasticJob() {
    config.backend = "tcp";
    config.world_size = 3;
    config.tcp.address = tcp::format_endpoint(endpoint);
    config.timeout = 60s;
  }

  /// Starts a member. Its result is the last generation that it has entered.
  std::future<Generation> start(int rank, const ElasticMain& rank_main) const {
    Config own = config;
    own.rank = rank;
    return std::async(std::launch::async, [own, rank_main] {
      Generation last{.number = -1};
      run_elastic(own, [&](ProcessGroup& world, const Generation& generation) {
        last = generation;
        rank_main(world, generation);
      });
      return last;
    });
  }

  std::vector<std::future<Generation>> start_all(const ElasticMain& rank_main) const {
    std::vector<std::future<Generation>> members;
    members.reserve(config.world_size.value());
    for (int rank = 0; rank < config.world_size; ++rank) members.push_back(start(rank, rank_main));
    return members;
  }

  Config config;
};

void add_ranks(ProcessGroup& world, const Generation& /*generation*/) {
  CHECK(sum_across(world, world.rank() + 1) == world.size() * (world.size() + 1) / 2);
}

TEST_CASE_FIXTURE(ElasticJob, "an undisturbed elastic job has one generation") {
  for (std::future<Generation>& member : start_all(add_ranks)) {
    const Generation last = member.get();
    CHECK(last.number == 0);
    CHECK(last.members == std::vector{0, 1, 2});
  }
}

TEST_CASE_FIXTURE(ElasticJob,
                  "a member that hangs is dropped, and the others finish their commit") {
  config.timeout = 2s;
  std::latch recovered(2);
  std::atomic<int> updates = 0;
  auto members = start_all([&](ProcessGroup& world, const Generation& generation) {
    if (generation.number > 0) {
      recovered.count_down();
      return add_ranks(world, generation);
    }
    if (world.rank() == 0) recovered.wait();
    commit(world, [&] { updates += 1 << (4 * world.rank()); });
  });
  CHECK(members[1].get().members == std::vector{1, 2});
  CHECK(members[2].get().members == std::vector{1, 2});
  const Caught dropped = caught<PeerError>([&] { members[0].get(); });
  CHECK_SAYS(dropped, "rank 0 was lost: timeout");
  CHECK_SAYS(dropped, "member 0 was dropped: generation 1 has started without it");
  CHECK(updates == 0x110);  // Both survivors had entered it, so it counts for them.
}

TEST_CASE_FIXTURE(ElasticJob, "the founders start without one that is frozen on their port") {
  config.timeout = 3s;
  const tcp::Acceptor never_accepts = tcp::listen_at(io, endpoint);
  std::future<Generation> first = start(1, add_ranks);
  const Generation last = start(2, add_ranks).get();
  CHECK(last.number == 0);
  CHECK(last.members == std::vector{1, 2});
  CHECK(first.get().members == last.members);
}

TEST_CASE_FIXTURE(ElasticJob, "a process that finds the job running joins it where it is offered") {
  config.tcp.job = "ours";
  std::latch started(3);
  const auto rank_main = [&](ProcessGroup& world, const Generation& generation) {
    if (generation.number == 0) started.count_down();
    while (world.size() < 4) admit_newcomers(world);
    add_ranks(world, generation);
  };
  auto members = start_all(rank_main);
  started.wait();
  members.push_back(start(1, rank_main));
  for (std::future<Generation>& member : members)
    CHECK(member.get().members == std::vector{0, 1, 2, 3});
}

TEST_CASE_FIXTURE(ElasticJob, "a process without a job id does not join by itself") {
  std::latch started(3);
  std::atomic<bool> refused = false;
  auto members = start_all([&](ProcessGroup& world, const Generation& generation) {
    if (generation.number == 0) started.count_down();
    while (max_across(world, refused ? 1 : 0) == 0) admit_newcomers(world);
  });
  started.wait();
  CHECK_FAILS(ConfigError, "set RANKWISE_JOIN=1 to join it", start(1, add_ranks).get());
  refused = true;
  for (std::future<Generation>& member : members) CHECK(member.get().number == 0);
}

TEST_CASE_FIXTURE(ElasticJob, "an exception or a mismatch ends an elastic job") {
  auto members = start_all([](ProcessGroup& world, const Generation& generation) {
    CHECK(generation.number == 0);
    if (world.rank() == 1) throw std::domain_error("out of data");
    world.barrier();
  });
  CHECK_THROWS_AS(members[1].get(), std::domain_error);
  for (const int rank : {0, 2}) CHECK_FAILS(PeerError, "out of data", members[rank].get());

  members = start_all([](ProcessGroup& world, const Generation& generation) {
    CHECK(generation.number == 0);
    world.allreduce(Tensor::zeros({world.rank() + 1}));
  });
  for (std::future<Generation>& member : members)
    CHECK_FAILS(MismatchError, "ranks disagree", member.get());
}

TEST_CASE_FIXTURE(ElasticJob, "founders whose configs differ all get a ConfigError") {
  config.world_size = 2;
  std::future<Generation> first = start(0, add_ranks);
  config.seed = 5;
  CHECK_FAILS(ConfigError, "seed 5", start(1, add_ranks).get());
  CHECK_FAILS(ConfigError, "seed 5", first.get());
}

TEST_CASE_FIXTURE(ElasticJob, "a job must start within its limits") {
  config.elastic = {.min_size = 4};
  CHECK_FAILS(ConfigError, R"(a world of 3, but "elastic.min_size" is 4)",
              start(0, add_ranks).get());
  CHECK_FAILS(ConfigError, "elastic.max_size",
              Config::parse(R"({"elastic": {"min_size": 3, "max_size": 2}})"));
}

TEST_CASE("an error of NCCL is the loss of the ranks that are silent, if there are any") {
  for (const int answering : {2, 3}) {
    asio::io_context io;
    std::exception_ptr outcome;
    tcp::Coordinator coordinator(io, 3, 60s, {.survey = 10ms}, [&](int, const tcp::Json& message) {
      if (message.contains("failure")) outcome = tcp::decode_error(message["failure"]);
    });
    coordinator.set_elastic();
    const std::exception_ptr error = std::make_exception_ptr(BackendError("no route", {1}));
    coordinator.receive(1, {{"failure", tcp::encode_error(error, 1)}});
    for (int rank = 0; rank < answering; ++rank)
      coordinator.receive(rank, {{"status", tcp::encode_status({})}});
    tcp::run_until(io, tcp::Deadline::max(), [&] { return outcome != nullptr; });
    if (answering == 3) {
      CHECK_FAILS(BackendError, "no route", std::rethrow_exception(outcome));
    } else {
      CHECK_FAILS(detail::MembershipChange, "rank 2 was lost", std::rethrow_exception(outcome));
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
