// How processes find each other, in any order of starting.
//
// 1. Each rank dials rank 0, opens a port of its own on the address that this connection leaves
//    from, and says who it is. The connection stays, as the rank's control connection.
// 2. When all have come, rank 0 sends them the roster: every rank's address, and a random token.
// 3. Each rank dials the ranks below it, and greets them with the token.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <boost/asio/ip/host_name.hpp>
#include <optional>
#include <random>
#include <thread>

#include "failure.hpp"
#include "mesh.hpp"
#include "rankwise/detail/diagnosis.hpp"
#include "rankwise/detail/units.hpp"
#include "reception.hpp"
#include "sockets.hpp"

namespace rankwise::tcp {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kProtocolVersion = 1;

std::string this_process() {
  return fmt::format("process {} on {}", getpid(), asio::ip::host_name());
}

class Rendezvous {
 public:
  Rendezvous(int rank, int size, detail::Address address, std::chrono::nanoseconds timeout)
      : mesh_{.rank = rank},
        size_(size),
        address_(std::move(address)),
        timeout_(timeout),
        deadline_(Clock::now() + timeout) {}

  Mesh run() {
    const Json roster = mesh_.rank == 0 ? gather_ranks() : enrol();
    Control& control =
        *(mesh_.control = std::make_unique<Control>(io(), mesh_.rank, std::move(control_sockets_)));
    try {
      connect_data(roster);
    } catch (const Error&) {
      control.report_failure(std::current_exception());
      run_until(io(), Deadline::max(), [&] { return control.has_verdict(); });
    }
    if (control.failure()) std::rethrow_exception(control.failure());
    return std::move(mesh_);
  }

 private:
  asio::io_context& io() const { return *mesh_.io; }

  std::vector<Endpoint> resolve(ErrorCode& error) const {
    asio::ip::tcp::resolver resolver(io());
    const auto found = resolver.resolve(address_.host, std::to_string(address_.port),
                                        asio::ip::tcp::resolver::numeric_service, error);
    return {found.begin(), found.end()};
  }

  /// A literal address or "localhost" is taken at its word. Any other name is served on all
  /// interfaces, because a host often knows its own name as 127.0.1.1.
  Acceptor listen_as_rank_zero() const {
    if (address_.host == "localhost") {
      return listen_at(io(), {asio::ip::address_v4::loopback(), address_.port});
    }
    ErrorCode is_name;
    const asio::ip::address literal = asio::ip::make_address(address_.host, is_name);
    if (!is_name) return listen_at(io(), {literal, address_.port});
    ErrorCode error;
    const std::vector<Endpoint> candidates = resolve(error);
    if (error) {
      throw BackendError(fmt::format("cannot resolve {}: {}", address_.host, error.message()));
    }
    const bool has_v4 =
        std::ranges::any_of(candidates, [](const Endpoint& e) { return e.address().is_v4(); });
    return listen_at(io(), {has_v4 ? asio::ip::tcp::v4() : asio::ip::tcp::v6(), address_.port});
  }

  /// Rank 0's side of steps 1 and 2.
  Json gather_ranks() {
    Acceptor door = listen_as_rank_zero();
    data_door_ = listen_at(io(), {door.local_endpoint().address(), 0});
    std::map<int, Json> hellos{{0, hello()}};
    const Reception reception(door, [&](const Json& greeting, Socket& socket) {
      const int rank = admit(greeting, hellos, socket);
      hellos[rank] = greeting;
      control_sockets_.emplace(rank, std::move(socket));
    });
    try {
      await_all(control_sockets_, 1, "join");
    } catch (const Error&) {
      for (auto& [rank, socket] : control_sockets_) send_failure(socket, std::current_exception());
      throw;
    }

    std::random_device random;
    Json roster{{"token", fmt::format("{:08x}{:08x}{:08x}", random(), random(), random())}};
    for (const auto& [rank, hello] : hellos) {
      roster["ranks"].push_back(
          {{"host", hello["host"]}, {"ip", hello["ip"]}, {"port", hello["port"]}});
    }
    for (auto& [rank, socket] : control_sockets_) write_message(socket, roster);
    return roster;
  }

  Json hello() const {
    const Endpoint own = data_door_.local_endpoint();
    return {{"rankwise", kProtocolVersion},
            {"rank", mesh_.rank},
            {"size", size_},
            {"process", this_process()},
            {"host", asio::ip::host_name()},
            {"ip", own.address().to_string()},
            {"port", own.port()}};
  }

  /// Returns a newcomer's rank. One that belongs to a misconfigured job is told so, and ends it.
  int admit(const Json& greeting, const std::map<int, Json>& hellos, Socket& socket) const {
    const auto refuse = [&](const std::string& reason) {
      const std::exception_ptr error = std::make_exception_ptr(ConfigError(reason));
      send_failure(socket, error);
      std::rethrow_exception(error);
    };
    const int version = greeting.at("rankwise");
    const std::string process = greeting.at("process");
    if (version != kProtocolVersion) {
      refuse(fmt::format("{} speaks version {} of the protocol, but rank 0 speaks version {}",
                         process, version, kProtocolVersion));
    }
    const int rank = greeting.at("rank");
    const int size = greeting.at("size");
    for (const char* key : {"host", "ip", "port"}) greeting.at(key);
    if (size != size_ || rank < 0 || rank >= size_) {
      refuse(fmt::format("{} is rank {} in a world of {}, but rank 0's world has {} ranks", process,
                         rank, size, size_));
    }
    if (hellos.contains(rank)) {
      refuse(fmt::format("rank {} is claimed twice: by {} and by {}", rank,
                         hellos.at(rank).at("process").get<std::string>(), process));
    }
    return rank;
  }

  static void send_failure(Socket& socket, const std::exception_ptr& error) {
    write_message(socket, {{"failure", encode_error(error, 0)}});
  }

  /// Runs the io_context until every rank from `first` up has a socket, or the world has failed.
  void await_all(const std::map<int, Socket>& sockets, int first, std::string_view verb) const {
    const auto missing = [&] {
      std::vector<int> ranks;
      for (int rank = first; rank < size_; ++rank) {
        if (!sockets.contains(rank)) ranks.push_back(rank);
      }
      return ranks;
    };
    const auto settled = [&] {
      return missing().empty() || (mesh_.control && mesh_.control->has_verdict());
    };
    if (run_until(io(), deadline_, settled)) return;
    throw TimeoutError(fmt::format("timeout: {} did not {} rank {} within {} (rendezvous at {})",
                                   detail::format_ranks(missing()), verb, mesh_.rank,
                                   detail::format_duration(timeout_), format_address(address_)),
                       missing());
  }

  /// The other ranks' side of steps 1 and 2.
  Json enrol() {
    Socket& socket = control_sockets_.emplace(0, io()).first->second;
    rank_zero_ = dial_rank_zero(socket);
    data_door_ = listen_at(io(), {socket.local_endpoint().address(), 0});
    write_message(socket, hello());

    std::optional<Json> answer;
    read_message(socket, kMaxMessageBytes, [&](const ErrorCode& error, const Json& message) {
      if (error) throw lost(0, error);
      answer = message;
    });
    // Rank 0 may have started later, and its own timeout names the missing ranks.
    run_until(io(), Clock::now() + timeout_ + 1s, [&] { return answer.has_value(); });
    if (!answer) {
      throw TimeoutError(
          fmt::format("timeout: {} took rank {}'s call, but gave no answer within {}",
                      format_address(address_), mesh_.rank, detail::format_duration(timeout_)),
          {0});
    }
    if (answer->contains("failure")) std::rethrow_exception(decode_error(answer->at("failure")));
    return *answer;
  }

  asio::ip::address dial_rank_zero(Socket& socket) const {
    std::vector<std::string> attempts;
    for (auto pause = 1ms; attempts.empty() || Clock::now() + pause < deadline_;
         pause = std::min(2 * pause, 200ms)) {
      if (!attempts.empty()) std::this_thread::sleep_for(pause);
      attempts.clear();
      ErrorCode error;
      for (const Endpoint& endpoint : resolve(error)) {
        const ErrorCode refusal =
            dial(io(), socket, endpoint, std::min(deadline_, Clock::now() + 10s));
        if (!refusal) return endpoint.address();
        attempts.push_back(fmt::format("{}: {}", format_endpoint(endpoint), refusal.message()));
      }
      if (attempts.empty()) attempts.push_back(error.message());
    }
    throw TimeoutError(fmt::format("timeout: rank {} could not reach rank 0 at {} within {} ({})",
                                   mesh_.rank, format_address(address_),
                                   detail::format_duration(timeout_), fmt::join(attempts, "; ")),
                       {0});
  }

  /// Step 3.
  void connect_data(const Json& roster) {
    deadline_ = Clock::now() + timeout_;
    const Json& ranks = roster.at("ranks");
    mesh_.ranks_on_host = static_cast<int>(std::ranges::count_if(ranks, [&](const Json& entry) {
      return entry.at("host") == ranks.at(mesh_.rank).at("host");
    }));

    const Reception reception(data_door_, [&](const Json& greeting, Socket& socket) {
      const int peer = greeting.at("rank");
      if (greeting.at("token") == roster.at("token") && peer > mesh_.rank && peer < size_) {
        mesh_.data.try_emplace(peer, std::move(socket));
      }
    });
    for (int peer = 0; peer < mesh_.rank; ++peer) {
      // Rank 0 may listen on all interfaces; the one that has answered already will do.
      const Endpoint endpoint(
          peer == 0 ? rank_zero_
                    : asio::ip::make_address(ranks.at(peer).at("ip").get<std::string>()),
          ranks.at(peer).at("port").get<std::uint16_t>());
      Socket& socket = mesh_.data.emplace(peer, io()).first->second;
      if (const ErrorCode error = dial(io(), socket, endpoint, deadline_)) {
        throw PeerError(fmt::format("rank {} cannot be reached from rank {} at {}: {}", peer,
                                    mesh_.rank, format_endpoint(endpoint), error.message()),
                        {peer});
      }
      write_message(socket, {{"token", roster.at("token")}, {"rank", mesh_.rank}});
    }
    await_all(mesh_.data, mesh_.rank + 1, "connect to");
  }

  Mesh mesh_;
  int size_;
  detail::Address address_;
  std::chrono::nanoseconds timeout_;
  Deadline deadline_;
  std::map<int, Socket> control_sockets_;
  Acceptor data_door_{io()};
  asio::ip::address rank_zero_;
};

}  // namespace

Mesh connect_process(int rank, int size, const detail::Address& address,
                     std::chrono::nanoseconds timeout) {
  try {
    return Rendezvous(rank, size, address, timeout).run();
  } catch (const Json::exception& error) {
    throw BackendError(fmt::format("{} does not answer as rank 0 would: {}",
                                   format_address(address), error.what()));
  }
}

}  // namespace rankwise::tcp
