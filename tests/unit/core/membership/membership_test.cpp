// These tests drive the membership protocol directly, without worlds. The network is one that no
// fault of the simulator makes: it loses, repeats and reorders messages, lets each clock jump, and
// reports living processes as dead.

#include "rankwise/detail/membership/membership.hpp"

#include <deque>
#include <map>
#include <random>

#include "testing.hpp"

namespace rankwise::test {
namespace {

using detail::Decision;
using detail::Report;

TEST_SUITE_BEGIN("sim");

/// Processes whose addresses are their indices. The first living one holds the rendezvous.
struct MembershipJob {
  struct Node {
    std::unique_ptr<detail::Membership> protocol;
    std::chrono::nanoseconds clock{};
    bool alive = true;
  };
  struct Packet {
    int from;
    std::string to;
    detail::MembershipMessage message;
  };

  explicit MembershipJob(int founders, Config::Elastic sizes = {}) {
    config.world_size = founders;
    config.elastic = sizes;
    config.timeout = 20s;
    for (int id = 0; id < founders; ++id) add(id, config);
  }

  void add(int id, const Config& own) {
    const int index = static_cast<int>(nodes.size());
    nodes.push_back({std::make_unique<detail::Membership>(
        own, detail::Peer{std::to_string(index), id},
        [this, index](const std::string& to, const detail::MembershipMessage& message) {
          packets.push_back({index, to, message});
        })});
    report(index, {.kind = Report::Kind::Start});
  }

  void report(int index, const Report& report) {
    nodes[index].protocol->report(report, nodes[index].clock);
  }

  void deliver(const Packet& packet) {
    const auto holder = std::ranges::find(nodes, true, &Node::alive);
    Node& from = nodes[packet.from];
    if (packet.to.empty() && only_first_holds && !nodes.front().alive) return;
    Node& to = packet.to.empty() ? *holder : nodes[std::stoi(packet.to)];
    if (!from.alive || is_lost(packet)) return;
    to.alive ? to.protocol->receive(packet.message, to.clock)
             : from.protocol->refused(packet.to, from.clock);
  }

  /// Delivers all messages in order, while `duration` passes on all clocks.
  void run_for(std::chrono::nanoseconds duration) {
    for (;; duration -= 100ms) {
      for (; !packets.empty(); packets.pop_front()) deliver(packets.front());
      if (duration <= 0s) return;
      for (Node& node : nodes) node.protocol->tick(node.clock += 100ms);
    }
  }

  /// The processes in `reporters` leave their world, whose error blames these members.
  void lose(const std::vector<int>& blamed, const std::vector<int>& reporters) {
    for (const int index : reporters)
      report(index, {.kind = Report::Kind::Change, .blamed = blamed});
    run_for(0s);
  }

  /// Returns the members of the process's next generation, or nothing if it has none.
  std::vector<int> members(int index) const {
    std::vector<int> ids;
    const std::optional<Decision> decision = nodes[index].protocol->decision();
    if (!decision) return ids;
    for (const detail::Peer& member : decision->view.members) ids.push_back(member.id);
    return ids;
  }

  Decision decision(int index) const { return nodes[index].protocol->decision().value(); }

  Config config;
  bool only_first_holds = false;  // As when the other processes are on other hosts.
  std::function<bool(const Packet&)> is_lost = [](const Packet&) { return false; };
  std::deque<Node> nodes;
  std::deque<Packet> packets;
};

TEST_CASE("a dead member is left out without any wait, even the leader") {
  for (const int victim : {0, 2}) {
    MembershipJob job(4);
    job.run_for(0s);
    REQUIRE(job.members(3) == std::vector{0, 1, 2, 3});
    std::vector survivors{0, 1, 2, 3};
    std::erase(survivors, victim);
    job.nodes[victim].alive = false;
    job.lose({victim}, survivors);
    for (const int index : survivors) CHECK(job.members(index) == survivors);
  }
}

TEST_CASE("a member whose program still computes is waited for, unless it is blamed") {
  MembershipJob job(5);
  job.run_for(0s);
  job.lose({4}, {0, 1, 2});
  job.run_for(15s);
  CHECK(job.members(0).empty());
  job.lose({4}, {3});
  CHECK(job.members(0) == std::vector{0, 1, 2, 3});
  CHECK(job.decision(4).kind == Decision::Kind::Dropped);
}

TEST_CASE("half of the members go on only with rank 0") {
  MembershipJob job(4);
  job.run_for(0s);
  job.nodes[0].alive = job.nodes[1].alive = false;
  job.lose({0}, {2, 3});
  CHECK(job.decision(3).kind == Decision::Kind::Failed);
  CHECK(job.decision(3).reason.starts_with("without members 0-1, only 2 of 4"));

  MembershipJob with_first(4);
  with_first.run_for(0s);
  with_first.nodes[1].alive = with_first.nodes[2].alive = false;
  with_first.lose({1}, {0, 3});
  CHECK(with_first.members(3) == std::vector{0, 3});
}

TEST_CASE("a timeout that all members survive drops the one that is blamed most") {
  MembershipJob job(4);
  job.run_for(0s);
  job.lose({3}, {0});
  job.lose({0}, {1, 2, 3});
  CHECK(job.members(1) == std::vector{1, 2, 3});
}

TEST_CASE("a generation that only its leader knows of is not replaced by another") {
  MembershipJob job(3);
  job.run_for(0s);
  job.is_lost = [](const MembershipJob::Packet& packet) {
    return packet.from == 2 || packet.to == "2" ||
           packet.message.kind == detail::MembershipMessage::Kind::Decided;
  };
  job.lose({2}, {0, 1});
  while (job.members(0).empty()) job.run_for(100ms);
  REQUIRE(job.members(0) == std::vector{0, 1});
  REQUIRE(job.members(1).empty());

  // Now the network has rank 0 on the other side, and the other two are a quorum.
  job.is_lost = [](const MembershipJob::Packet& packet) {
    return packet.from == 0 || packet.to == "0";
  };
  job.lose({0}, {2});
  job.run_for(10s);
  CHECK(job.members(1) == std::vector{0, 1});
  CHECK(job.decision(2).kind == Decision::Kind::Dropped);
}

TEST_CASE("the commits that count are those that all survivors have entered") {
  MembershipJob job(4);
  job.run_for(0s);
  job.nodes[1].alive = false;
  for (const auto& [index, commits] : {std::pair{0, 8}, {2, 7}, {3, 8}})
    job.report(index, {.kind = Report::Kind::Change, .blamed = {1}, .commits = commits});
  job.run_for(0s);
  CHECK(job.decision(0).view.commits == 7);
}

TEST_CASE("newcomers get unused ids, only at a join, and only up to max_size") {
  MembershipJob job(3, {.max_size = 3});
  job.run_for(0s);
  job.add(detail::kNewcomer, job.config);
  job.add(detail::kNewcomer, job.config);
  job.run_for(60s);
  CHECK_FALSE(job.nodes[0].protocol->has_newcomers(job.nodes[0].clock));
  job.nodes[2].alive = false;
  job.lose({2}, {0, 1});
  CHECK(job.members(0) == std::vector{0, 1});
  CHECK(job.nodes[0].protocol->has_newcomers(job.nodes[0].clock));
  job.lose({}, {0, 1});
  CHECK(job.members(3) == std::vector{0, 1, 3});
  CHECK(job.members(4).empty());

  job.report(1, {.kind = Report::Kind::Finished, .preemption = "rank 1 was preempted"});
  job.run_for(0s);
  CHECK(job.decision(4).kind == Decision::Kind::Finished);
  CHECK(job.decision(4).preemption == "rank 1 was preempted");
}

TEST_CASE("founders that have met go on without the rendezvous") {
  MembershipJob job(5);
  job.only_first_holds = true;
  job.nodes[4].alive = false;
  job.run_for(1s);
  job.nodes[0].alive = false;
  job.run_for(21s);
  for (const int index : {1, 2, 3}) CHECK(job.members(index) == std::vector{1, 2, 3});
}

TEST_CASE("the members stay a quorum, however many newcomers die") {
  MembershipJob job(2);
  for (int i = 0; i < 3; ++i) job.add(detail::kNewcomer, job.config);
  job.run_for(1s);
  for (const int index : {2, 3, 4}) job.nodes[index].alive = false;
  job.lose({}, {0, 1});
  REQUIRE(job.members(1) == std::vector{0, 1, 2, 3});
  job.lose({2}, {0, 1});
  CHECK(job.members(1) == std::vector{0, 1});
}

TEST_CASE("a newcomer with another config is refused, and disturbs nobody") {
  MembershipJob job(2);
  job.run_for(0s);
  Config other = job.config;
  other.seed = 7;
  job.add(detail::kNewcomer, other);
  job.run_for(2s);
  CHECK(job.decision(2).bad_config);
  CHECK_FALSE(job.nodes[0].protocol->has_newcomers(job.nodes[0].clock));
  CHECK_FALSE(job.nodes[0].protocol->why_generation_ended());
}

/// Delivers, repeats or loses one message, or lets a clock jump, or reports a false death.
void make_random_move(MembershipJob& job, std::mt19937& random) {
  MembershipJob::Node& node = job.nodes[random() % job.nodes.size()];
  if (const auto kind = random() % 100; kind < 70 && !job.packets.empty()) {
    const auto packet = job.packets.begin() + static_cast<int>(random() % job.packets.size());
    const MembershipJob::Packet copy = kind >= 5 ? std::move(*packet) : *packet;
    if (kind >= 5) job.packets.erase(packet);
    if (kind < 55) job.deliver(copy);
  } else if (kind < 99) {
    node.protocol->tick(node.clock += 1ms * (random() % 1500));
  } else {
    node.protocol->refused(std::to_string(random() % job.nodes.size()), node.clock);
  }
}

/// Makes random moves, and returns the view that each generation got.
std::map<int, detail::View> run_on_bad_network(std::uint32_t seed) {
  std::mt19937 random(seed);
  const int size = 2 + static_cast<int>(seed % 4);
  MembershipJob job(size);
  std::map<int, detail::View> views;
  for (int move = 0; move < 500; ++move) {
    make_random_move(job, random);
    for (int each = 0; each < size; ++each) {
      const std::optional<Decision> decision = job.nodes[each].protocol->decision();
      if (!decision || decision->kind != Decision::Kind::Next) continue;
      const detail::View& view = decision->view;
      if (views.try_emplace(view.number, view).first->second != view)
        FAIL("seed " << seed << " gave generation " << view.number << " two views");
      const int blamed = static_cast<int>(random() % size);
      if (random() % 4 == 0) job.report(each, {.kind = Report::Kind::Change, .blamed = {blamed}});
    }
  }
  return views;
}

TEST_CASE("however bad the network, a generation has one successor, which is a quorum of it") {
  const char* wanted = std::getenv("RANKWISE_FUZZ_ROUNDS");
  const int rounds = wanted == nullptr ? 300 : std::stoi(wanted);
  int successors = 0;
  for (int seed = 0; seed < rounds; ++seed) {
    const std::map<int, detail::View> views = run_on_bad_network(seed);
    for (const auto& [number, view] : views) {
      if (number == 0) continue;
      const std::vector<detail::Peer>& before = views.at(number - 1).members;
      const auto survives = [&](const detail::Peer& member) {
        return std::ranges::count(view.members, member) > 0;
      };
      const auto kept = std::ranges::count_if(before, survives);
      CHECK(2 * kept + (survives(before.front()) ? 1 : 0) > std::ssize(before));
      ++successors;
    }
  }
  CHECK(successors > rounds);
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
