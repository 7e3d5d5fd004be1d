// Ranks that meet as processes do, each through a Process of its own.

#include <filesystem>
#include <future>
#include <thread>

#include "asio.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("tcp");

namespace asio = boost::asio;

/// Holds a loopback port that only rank 0 may listen on.
struct Job {
  Job() {
    holder.set_option(tcp::Socket::reuse_address(true));
    holder.bind({asio::ip::address_v4::loopback(), 0});
    endpoint = holder.local_endpoint();
  }

  Config config(int rank, int size) const {
    Config result = world_of("tcp", size);
    result.rank = rank;
    result.timeout = timeout;
    result.tcp.address = host + ":" + std::to_string(endpoint.port());
    return result;
  }

  /// Starts a rank that sums the ranks' numbers.
  std::future<int> start(int rank, int size) const {
    return std::async(std::launch::async, [rank, world = config(rank, size)] {
      Process process(world);
      int sum = rank;
      process.world().allreduce(Tensor::wrap(std::span(&sum, 1)));
      process.close();
      return sum;
    });
  }

  /// Connects as soon as rank 0 listens, and says `words`.
  tcp::Socket stray(std::string_view words) {
    tcp::Socket socket(io);
    tcp::ErrorCode refused;
    do {
      socket.close();
      socket.connect(endpoint, refused);
    } while (refused);
    socket.write_some(asio::buffer(words));
    return socket;
  }

  asio::io_context io;
  tcp::Socket holder{io, asio::ip::tcp::v4()};
  tcp::Endpoint endpoint;
  std::string host = "127.0.0.1";
  std::chrono::nanoseconds timeout = 60s;
};

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

TEST_CASE_FIXTURE(Job, "ranks start in any order, and leave no descriptor behind") {
  const std::ptrdiff_t before = open_descriptors();
  for (const char* name : {"127.0.0.1", "localhost"}) {
    host = name;
    std::vector<std::future<int>> ranks;
    for (const int rank : {3, 1, 4, 0, 2}) ranks.push_back(start(rank, 5));
    for (auto& rank : ranks) CHECK(rank.get() == 10);
  }
  run(world_of("tcp", 3), [](ProcessGroup& world) { world.barrier(); });
  CHECK(open_descriptors() == before);
}

TEST_CASE_FIXTURE(Job, "strays block nobody and take no place") {
  using namespace std::string_view_literals;
  std::future<int> first = start(0, 2);
  stray("").close();
  std::vector<tcp::Socket> strays;
  for (const std::string_view words : {"abc"sv, "GET / HTTP/1.1\r\n\r\n"sv, "\2\0\0\0{}"sv,
                                       "\16\0\0\0{\"rankwise\":1}"sv, "\xff\xff\xff\xff"sv}) {
    strays.push_back(stray(words));
  }
  CHECK(start(1, 2).get() == 1);
  CHECK(first.get() == 1);
}

TEST_CASE_FIXTURE(Job, "a port in use fails at once, by address") {
  tcp::Acceptor other(io, endpoint);
  CHECK_FAILS(BackendError, "cannot listen at " + config(0, 2).tcp.address, start(0, 2).get());
}

TEST_CASE_FIXTURE(Job, "a rank that is claimed twice") {
  std::array ranks{start(0, 3), start(1, 3), start(1, 3)};
  for (auto& rank : ranks) CHECK_FAILS(ConfigError, "rank 1 is claimed twice", rank.get());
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
  CHECK_FAILS(BackendError, "file descriptors",
              run(world_of("tcp", 100'000), [](ProcessGroup&) {}));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
