// This file implements connect_process(), by which the processes of a job find each other. They may
// start in any order.
//
// 1. Each rank connects to the bootstrap root on rank 0, opens a port of its own, and sends its
//    RankInfo. That connection stays open as the rank's control connection.
// 2. When all ranks have joined, rank 0 sends them the roster and a random token. It then tells
//    each rank the address at which that rank has reached it.
//
// The ranks connect to each other only when they need to (dial/process_dialer.hpp). The token is
// the job's id in those handshakes.

#include <fmt/format.h>
#include <unistd.h>

#include <boost/asio/ip/host_name.hpp>
#include <optional>

#include "bootstrap/bootstrap_root.hpp"
#include "bootstrap/enrolment.hpp"
#include "bootstrap/rank_connections.hpp"
#include "dial/process_dialer.hpp"
#include "handshake/handshake.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/diagnosis/running_clock.hpp"
#include "rankwise/detail/util/stoppable_thread.hpp"
#include "rankwise/detail/util/units.hpp"
#include "socket/failure.hpp"
#include "socket/unix_sockets.hpp"

namespace rankwise::tcp {
namespace {

using namespace std::chrono_literals;

class Rendezvous {
 public:
  Rendezvous(const Config& config, const detail::RendezvousInfo& rendezvous, const Network& network)
      : connections_{.rank = config.rank.value()},
        size_(config.world_size.value()),
        timeout_(config.timeout),
        intervals_(config.intervals),
        settings_(detail::shared_settings(config)),
        through_store_(rendezvous.is_store),
        shared_memory_(config.tcp.shared_memory),
        generation_(config.generation),
        network_(network),
        interface_(address_of_interface(config.tcp.interface, network)),
        root_(io(), rendezvous, network, timeout_) {
    if (rendezvous.one_host) interface_.reset();
  }

  RankConnections run() {
    if (generation_) keep_checking_start();
    Socket socket(io());
    std::optional<Acceptor> acceptor;
    if (connections_.rank == 0) {
      acceptor = root_.listen(socket);
    } else {
      root_.connect(socket, connections_.rank);
    }
    const Json reply = acceptor ? gather_ranks(*acceptor) : enrol(std::move(socket));

    auto roster = reply.at("roster").get<Roster>();
    if (!roster.is_complete(size_)) throw protocol_error(0, "a roster of another size");
    connections_.hosts = std::make_shared<const std::vector<int>>(roster.hosts);
    connections_.host_shares_memory = roster.host_shares_memory(connections_.rank);
    connections_.control = std::make_unique<Control>(io(), connections_.rank, timeout_, intervals_,
                                                     std::move(control_sockets_));
    if (generation_) connections_.control->set_elastic();
    connections_.dialer = make_process_dialer(
        io(), {.rank = connections_.rank,
               .roster = std::move(roster),
               .rank_zero = rank_zero_,
               .credentials = {root_.credentials().secret, reply.at("token").get<std::string>()},
               .timeout = timeout_,
               .tcp_listener = std::move(tcp_listener_),
               .unix_listener = std::move(unix_listener_)});
    return std::move(connections_);
  }

 private:
  asio::io_context& io() const { return *connections_.io; }

  /// Makes every wait of this object end by an exception once a member of the generation is lost.
  void keep_checking_start() {
    check_timer_.expires_after(Clock::kTick / 5);
    check_timer_.async_wait([this, alive = std::weak_ptr(alive_)](const ErrorCode& /*error*/) {
      if (alive.expired()) return;
      generation_.value().check_start();
      keep_checking_start();
    });
  }

  /// Opens the rank's listeners for data connections, and returns the RankInfo that advertises
  /// them.
  RankInfo listen_for_peers(const Ip& local) {
    tcp_listener_ =
        listen_at(io(), {interface_.value_or(address_for_peers(local, root_.host(), network_)), 0});
    const Endpoint own = tcp_listener_.local_endpoint();
    const std::uint64_t unix_id = std::stoull(random_token().substr(0, 16), nullptr, 16) | 1;
    if (shared_memory_) unix_listener_ = listen_unix(io(), unix_id);
    return {.rank = connections_.rank,
            .size = size_,
            .process = fmt::format("process {} on {}", getpid(), asio::ip::host_name()),
            .ip = own.address().to_string(),
            .port = own.port(),
            .host = host_id(),
            .unix_id = unix_listener_ ? unix_id : 0,
            .settings = settings_};
  }

  /// Runs rank 0's side, and returns the reply that it sent to all ranks.
  Json gather_ranks(Acceptor& acceptor) {
    Enrolment enrolment(listen_for_peers(acceptor.local_endpoint().address()), through_store_);
    enrolment.run(io(), acceptor, root_.credentials(), timeout_, root_.address());
    control_sockets_ = std::move(enrolment.sockets());
    Json reply{{"token", random_token()}, {"roster", enrolment.roster()}};
    const std::string encoded = encode_message(reply);
    for (auto& [rank, socket] : control_sockets_) {
      const std::string reached = socket.local_endpoint().address().to_string();
      write_bytes(socket, encoded + encode_message({{"reached", reached}}));
    }
    rank_zero_ = {asio::ip::address_v4::loopback()};
    return reply;
  }

  /// Runs any other rank's side, and returns rank 0's reply.
  Json enrol(Socket connected) {
    Socket& socket = control_sockets_.emplace(0, std::move(connected)).first->second;
    const Ip given = socket.remote_endpoint().address();
    write_message(socket, listen_for_peers(socket.local_endpoint().address()));

    // Rank 0 may have started later than this rank. The extra second favours rank 0's own timeout
    // error, which names the missing ranks.
    const Deadline deadline = Clock::now() + timeout_ + 1s;
    Json reply = read_from_root(socket, deadline);
    if (reply.contains("failure")) std::rethrow_exception(decode_error(reply.at("failure")));
    const auto reached = read_from_root(socket, deadline + 1s).at("reached").get<std::string>();
    ErrorCode ignored;
    rank_zero_ = addresses_of_rank_zero(asio::ip::make_address(reached, ignored), {given});
    return reply;
  }

  Json read_from_root(Socket& socket, Deadline deadline) {
    std::optional<Json> reply;
    read_message(socket, [&](const ErrorCode& error, const Json& message) {
      if (error) throw lost_peer_error(0, error);
      reply = message;
    });
    if (run_until(io(), deadline, [&] { return reply.has_value(); })) return std::move(*reply);
    throw TimeoutError(
        fmt::format("timeout: {} took rank {}'s call, but gave no answer within {}",
                    root_.address(), connections_.rank, detail::format_duration(timeout_)),
        {0});
  }

  RankConnections connections_;
  int size_;
  std::chrono::nanoseconds timeout_;
  detail::Intervals intervals_;
  std::map<std::string, std::string> settings_;
  bool through_store_;
  bool shared_memory_;
  std::optional<detail::GenerationSetup> generation_;
  Network network_;
  std::optional<Ip> interface_;
  BootstrapRoot root_;
  std::map<int, Socket> control_sockets_;
  Acceptor tcp_listener_{io()};
  std::optional<Acceptor> unix_listener_;
  std::vector<Ip> rank_zero_;  // The addresses at which to try rank 0's host.
  Timer check_timer_{io()};
  // The io_context outlives this object, and may run the timer's handler afterwards.
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
};

}  // namespace

RankConnections connect_process(const Config& config, const detail::RendezvousInfo& rendezvous,
                                const Network& network) {
  // The clock must be read regularly, also while this thread is blocked, as in a name lookup.
  const detail::StoppableThread ticker([](const detail::StoppableThread::Sleep& sleep) {
    while (sleep(detail::RunningClock::kTick)) detail::RunningClock::now();
  });
  try {
    return Rendezvous(config, rendezvous, network).run();
  } catch (const detail::MembershipChange&) {
    if (config.generation) throw;
    std::rethrow_exception(detail::loss_as_peer_error(std::current_exception()));
  } catch (const Json::exception& error) {
    throw protocol_error(0, fmt::format("a malformed roster ({})", error.what()));
  }
}

}  // namespace rankwise::tcp
