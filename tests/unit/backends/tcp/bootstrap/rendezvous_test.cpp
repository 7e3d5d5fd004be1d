// These tests check how the processes of a TCP job find each other, and that connections from
// outside the job are kept out. All ranks run in this process, on loopback.

#include <sys/resource.h>

#include <atomic>
#include <boost/asio/read.hpp>
#include <filesystem>
#include <mutex>
#include <semaphore>
#include <thread>

#include "backends/tcp/tcp_job.hpp"
#include "bootstrap/enrolment.hpp"
#include "handshake/handshake.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("tcp");

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

TEST_CASE_FIXTURE(Job, "ranks start in any order, and leave no descriptor behind") {
  const std::ptrdiff_t before = open_descriptors();
  for (const char* name : {"127.0.0.1", "localhost"}) {
    rendezvous.host = name;
    std::vector<std::future<int>> ranks;
    for (const int rank : {3, 1, 4, 0, 2}) ranks.push_back(start(rank, 5));
    for (auto& rank : ranks) CHECK(rank.get() == 10);
  }
  run(world_of("tcp", 3), [](ProcessGroup& world) {
    for (int i = 0; i < 200; ++i) world.split(i % 2 * world.rank())->barrier();
  });
  CHECK(open_descriptors() == before);
}

TEST_CASE_FIXTURE(Job, "strays block nobody and take no place") {
  using namespace std::string_literals;
  std::future<int> first = start(0, 2);
  connect_raw("").close();
  std::vector<tcp::Socket> unrelated;
  for (const std::string& bytes : {"abc"s, "GET / HTTP/1.1\r\n\r\n"s, std::string(100, '\xff'),
                                   "RANKWISE\4\0\0\0"s + std::string(100, '\x7f')}) {
    unrelated.push_back(connect_raw(bytes));
  }
  // These are more silent connections than rank 0 keeps open.
  for (int i = 0; i < 100; ++i) unrelated.push_back(connect_raw(""));

  // A client that knows the secret is still dropped for an oversized or malformed first message.
  for (const std::string& bytes : {"\xff\xff\xff\xff"s, "\2\0\0\0{}"s}) {
    tcp::Socket& authenticated = unrelated.emplace_back(connect_raw(""));
    CHECK(tcp::client_handshake(io, authenticated, {"ours"}, tcp::Deadline::max()).reason == "");
    tcp::write_bytes(authenticated, bytes);
  }
  CHECK(start(1, 2).get() == 1);
  CHECK(first.get() == 1);
}

TEST_CASE_FIXTURE(Job, "a wrong secret is told so, and disturbs nobody") {
  std::future<int> first = start(0, 2);
  for (const char* wrong : {"theirs", ""}) {
    rendezvous.secret = wrong;
    CHECK_FAILS(ConfigError, "another RANKWISE_SECRET", start(1, 2).get());
  }
  rendezvous.secret = "ours";
  CHECK(start(1, 2).get() == 1);
  CHECK(first.get() == 1);
}

TEST_CASE_FIXTURE(Job, "a rank 0 of another version is named") {
  tcp::Acceptor newer(io, endpoint);
  std::future<int> rank = start(1, 2);
  tcp::Socket socket = newer.accept();
  tcp::write_bytes(socket, "RANKWISE\x09" + std::string(23, '\0'));
  CHECK_FAILS(ConfigError, "it speaks version 9 of the protocol", rank.get());
}

TEST_CASE_FIXTURE(Job,
                  "a port that another program has is named, without waiting for the timeout") {
  const tcp::Acceptor other(io, endpoint);
  CHECK_FAILS(BackendError, "cannot listen at " + address(), start(0, 2).get());
}

TEST_CASE_FIXTURE(Job, "jobs whose ports collide each find their own rank 0") {
  const ReservedPort spare;
  rendezvous.ports.push_back(spare.endpoint.port());
  std::future<int> theirs = start(0, 2);
  connect_raw("");
  rendezvous.job = "second";
  std::array ours{start(1, 3), start(0, 3), start(2, 3)};
  for (auto& rank : ours) CHECK(rank.get() == 3);
  rendezvous.job = "";
  CHECK(start(1, 2).get() == 1);
  CHECK(theirs.get() == 1);
}

TEST_CASE_FIXTURE(Job, "jobs that are given one port take turns, and never mix") {
  for (const char* name : {"127.0.0.1", "localhost"}) {
    rendezvous.host = name;
    rendezvous.job = "first";
    std::future<int> first = start(0, 2);
    connect_raw("");
    rendezvous.job = "second";
    // The second job's ranks look up the host in each attempt, which shows when one has failed.
    std::counting_semaphore<> attempts(0);
    network.resolve = [&](const std::string&, tcp::ErrorCode&) {
      attempts.release();
      return std::vector{endpoint.address()};
    };
    std::array second{start(1, 2, 100), start(0, 2, 100)};
    for (int i = 0; i < 5; ++i) attempts.acquire();
    rendezvous.job = "first";
    CHECK(start(1, 2).get() + first.get() == 2);
    for (auto& rank : second) CHECK(rank.get() == 201);
    network = tcp::system_network();
  }
}

TEST_CASE_FIXTURE(Job, "a timeout names the other job that was in the way") {
  std::future<int> first = start(0, 2);
  connect_raw("");
  rendezvous.job = "second";
  timeout = 1s;
  std::array second{start(0, 2), start(1, 2)};
  CHECK_FAILS(TimeoutError, "another job kept rank 0's port", second[0].get());
  CHECK_FAILS(TimeoutError, "it belongs to another job", second[1].get());
  rendezvous.job = "";
  timeout = 60s;
  CHECK(start(1, 2).get() + first.get() == 2);
}

TEST_CASE_FIXTURE(Job, "a name that resolves late is waited for, and rank 0 needs no name") {
  rendezvous.host = "node0";
  std::atomic<int> lookups = 0;
  network.resolve = [&](const std::string&, tcp::ErrorCode& error) {
    if (++lookups > 5) return std::vector{endpoint.address()};
    error = asio::error::host_not_found;
    return std::vector<tcp::Ip>();
  };
  std::array ranks{start(0, 2), start(1, 2)};
  for (auto& rank : ranks) CHECK(rank.get() == 1);
}

TEST_CASE_FIXTURE(Job, "ranks whose seeds or meshes differ all get the error") {
  std::vector<std::future<int>> ranks;
  for (const int rank : {0, 1, 2, 3}) {
    seed = rank == 2 ? UINT64_MAX : 1;
    ranks.push_back(start(rank, 4));
  }
  for (auto& rank : ranks) {
    const Caught error = caught<ConfigError>([&] { rank.get(); });
    CHECK_SAYS(error, "differ in \"seed\"");
    CHECK_SAYS(error, ", and 18446744073709551615 on rank 2");
    CHECK(error.ranks == std::vector{0, 2});
  }

  const auto beside = [&](const std::vector<Mesh::Axis>& other) {
    mesh = {{"dp", 2}, {"tp", 1}};
    [[maybe_unused]] const std::future<int> first = start(0, 2);
    mesh = other;
    return start(1, 2).get();
  };
  CHECK(beside({{"dp", -1}, {"tp", 1}}) == 1);
  CHECK_FAILS(ConfigError, "differ in \"mesh\"", beside({{"dp", 1}, {"tp", 2}}));
  CHECK_FAILS(ConfigError, "differ in \"mesh\"", beside({{"tp", 1}, {"dp", 2}}));
  CHECK_FAILS(ConfigError, "and {} on rank 1", beside({}));
}

TEST_CASE_FIXTURE(Job, "each address of a name is tried, and the error lists them") {
  network.resolve = [](const std::string&, tcp::ErrorCode&) {
    return std::vector<tcp::Ip>{asio::ip::address_v6::loopback(), asio::ip::address_v4::loopback()};
  };
  std::array ranks{start(1, 2), start(0, 2)};
  for (auto& rank : ranks) CHECK(rank.get() == 1);
  timeout = 100ms;
  const Caught error = caught<TimeoutError>([&] { start(1, 2).get(); });
  CHECK_SAYS(error, "([::1]:");
  CHECK_SAYS(error, "; " + address() + ": ");
}

/// Serves one client as torchrun's store does, for a single key.
void serve_store(tcp::Socket client, std::string& value, std::mutex& mutex) {
  tcp::ErrorCode error;
  const auto take = [&](std::size_t count) {
    std::string bytes(count, '\0');
    asio::read(client, asio::buffer(bytes), error);
    return bytes;
  };
  const auto length_prefixed = [&] { return take(static_cast<unsigned char>(take(8).front())); };
  CHECK(take(5) == std::string("\0\xce\xf7\x85\x3c", 5));
  for (char opcode = take(1).front(); !error; opcode = take(1).front()) {
    if (opcode == 5) take(8);
    CHECK(length_prefixed() == "/rankwise/rank0");
    const std::string fresh = opcode == 1 ? length_prefixed() : "";
    const std::scoped_lock lock(mutex);
    if (opcode == 1) value = fresh;
    if (opcode == 3)
      tcp::write_bytes(client, static_cast<char>(value.size()) + std::string(7, '\0') + value);
    if (opcode == 5) tcp::write_bytes(client, std::string(1, value.empty() ? 1 : 0));
  }
}

TEST_CASE_FIXTURE(Job, "ranks meet through a store that holds the port, also when it is stale") {
  tcp::Acceptor store(io, endpoint);
  rendezvous.is_store = true;
  const ReservedPort gone;
  std::mutex mutex;
  for (std::string value :
       {std::string(), std::to_string(gone.endpoint.port()) + " old 127.0.0.1"}) {
    std::future<int> second = start(1, 2);
    const std::jthread one(serve_store, store.accept(), std::ref(value), std::ref(mutex));
    std::future<int> first = start(0, 2);
    const std::jthread other(serve_store, store.accept(), std::ref(value), std::ref(mutex));
    CHECK(first.get() + second.get() == 2);
  }
}

TEST_CASE_FIXTURE(Job, "a rank that is claimed twice") {
  for (const int twice : {0, 1}) {
    std::future<int> first = start(0, 3);
    connect_raw("");
    std::array ranks{std::move(first), start(1, 3), start(twice, 3)};
    for (auto& rank : ranks) {
      const Caught error = caught<ConfigError>([&] { rank.get(); });
      CHECK_SAYS(error, "rank " + std::to_string(twice) + " is claimed twice: by process ");
    }
  }
}

TEST_CASE_FIXTURE(Job, "a rank that is lost before all have come") {
  std::future<int> first = start(0, 3);
  tcp::Socket departing = connect_raw("");
  tcp::client_handshake(io, departing, {"ours"}, tcp::Deadline::max());
  tcp::write_message(departing, tcp::RankInfo{.rank = 1, .size = 3});
  departing.close();
  CHECK_FAILS(PeerError, "rank 1 was lost", first.get());
}

TEST_CASE("rank 0 answers each rank that waits, even between surveys, or it would seem frozen") {
  asio::io_context io;
  int answers = 0;
  tcp::Coordinator coordinator(io, 3, 1s, {},
                               [&](int rank, const tcp::Json&) { answers += rank == 2 ? 1 : 0; });
  coordinator.receive(1, {{"waiting", true}});
  const int before = answers;
  coordinator.receive(2, {{"waiting", true}});
  CHECK(answers == before + 1);
}

TEST_CASE_FIXTURE(Job, "world sizes that differ") {
  std::array ranks{start(0, 4), start(1, 3)};
  for (auto& rank : ranks) {
    CHECK_FAILS(ConfigError, "a world of 3, but rank 0's world has 4", rank.get());
  }
}

TEST_CASE_FIXTURE(Job, "ranks that never start are named at the timeout") {
  timeout = 100ms;
  const Caught error = caught<TimeoutError>([&] { start(0, 3).get(); });
  CHECK_SAYS(error, "ranks 1-2 did not join rank 0 within 100ms");
  CHECK(error.ranks == std::vector{1, 2});
  CHECK_FAILS(TimeoutError, "could not reach rank 0 at 127.0.0.1", start(1, 3).get());
}

TEST_CASE_FIXTURE(Job, "an exception that unwinds a Process ends the world") {
  std::future<int> other = start(0, 2);
  const auto failing = [&] {
    const Process process(config(1, 2));
    throw std::domain_error("mine");
  };
  CHECK_THROWS_AS(failing(), std::domain_error);
  CHECK_FAILS(PeerError, "rank 1 failed", other.get());
}

TEST_CASE("a Process without a rank is a world of one") {
  for (const char* backend : {"sim", "tcp"}) {
    Process process(world_of(backend, 1));
    CHECK(same_bits(process.world().allgather(tensor({4})), tensor({4}).reshape({1, 1})));
    process.close();
    process.close();
    CHECK_FAILS(UsageError, "has ended", process.world().barrier());
    CHECK_FAILS(ConfigError, "a Process is one rank", const Process many(world_of(backend, 2)));
  }
}

TEST_CASE("a world with more sockets than the process may have is refused at once") {
  // Some containers allow a billion descriptors, which would be enough.
  rlimit limit{};
  REQUIRE(getrlimit(RLIMIT_NOFILE, &limit) == 0);
  limit = {std::min<rlim_t>(limit.rlim_cur, 1 << 20), std::min<rlim_t>(limit.rlim_max, 1 << 20)};
  REQUIRE(setrlimit(RLIMIT_NOFILE, &limit) == 0);
  CHECK_FAILS(BackendError, "file descriptors",
              run(world_of("tcp", 100'000), [](ProcessGroup&) {}));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
