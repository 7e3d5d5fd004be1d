// This file implements process_dialer.hpp. It answers the requests that outgoing_dial.hpp
// describes, and decides which connection stays when two ranks dial each other at once.

#include "dial/process_dialer.hpp"

#include <map>

#include "dial/outgoing_dial.hpp"
#include "handshake/handshake_acceptor.hpp"
#include "socket/unix_sockets.hpp"

namespace rankwise::tcp {
namespace {

/// On a host with hundreds of ranks that all talk to each other, the segments would take gigabytes.
/// So a rank that has this many makes its further connections without one.
constexpr std::size_t kMaxSegmentsOfRank = 128;

class ProcessDialer final : public Dialer {
 public:
  ProcessDialer(asio::io_context& io, ProcessDialerSetup setup)
      : io_(io),
        setup_(std::move(setup)),
        ring_size_(ring_bytes(setup_.roster.ranks_on_host_of(setup_.rank))),
        connected_(setup_.roster.size()) {}

  void start(Handler handler) override {
    handler_ = std::move(handler);
    const auto listen = [&](std::optional<HandshakeAcceptor>& acceptor, Acceptor& listener) {
      acceptor.emplace(listener, setup_.credentials, setup_.roster.size(),
                       [this](const Json& request, Socket& socket) { receive(request, socket); });
    };
    listen(tcp_acceptor_, setup_.tcp_listener);
    if (setup_.unix_listener) listen(unix_acceptor_, *setup_.unix_listener);
  }

  void dial(int peer) override {
    if (connected_.at(peer) || dials_.contains(peer)) return;
    const auto outgoing = std::make_shared<OutgoingDial>(
        io_, plan_for(peer), [this](int to, Socket socket, std::shared_ptr<SharedSegment> segment) {
          hand_over(to, std::move(socket), std::move(segment));
        });
    dials_.emplace(peer, outgoing);
    outgoing->start();
  }

  void stop() override {
    for (const auto& [peer, outgoing] : dials_) outgoing->stop();
  }

  std::vector<StalledLink> stalled() const override {
    std::vector<StalledLink> links;
    links.reserve(dials_.size());
    for (const auto& [peer, outgoing] : dials_) links.push_back(outgoing->stalled());
    return links;
  }

 private:
  std::vector<Ip> addresses_of(int rank) const {
    return peer_addresses(asio::ip::make_address(setup_.roster.ips[rank]), setup_.rank_zero);
  }

  OutgoingDial::Plan plan_for(int peer) const {
    const Roster& roster = setup_.roster;
    std::vector<Endpoint> endpoints;
    for (const Ip& address : addresses_of(peer))
      endpoints.emplace_back(address, roster.ports[peer]);
    return {.rank = setup_.rank,
            .peer = peer,
            .credentials = setup_.credentials,
            .unix_id = roster.may_share_memory(setup_.rank, peer) ? roster.unix_ids[peer] : 0,
            .endpoints = std::move(endpoints),
            .own_address = addresses_of(setup_.rank).front(),
            .ring_size = segments_ + dials_.size() < kMaxSegmentsOfRank ? ring_size_ : 0,
            .timeout = setup_.timeout};
  }

  /// Takes a request from a client that has passed the handshake.
  void receive(const Json& request, Socket& socket) {
    const int peer = request.at("from");
    if (request.at("to") != setup_.rank || peer == setup_.rank || peer < 0 ||
        peer >= setup_.roster.size()) {
      return;
    }
    if (!is_unix(socket)) {
      limit_retransmission_delay(socket, setup_.timeout);
      return answer(peer, std::move(socket), {});
    }
    const auto client = std::make_shared<Socket>(std::move(socket));
    client->async_wait(Socket::wait_read, [this, peer, client](const ErrorCode&) {
      if (const std::optional<Descriptor> file = receive_descriptor(*client))
        answer(peer, std::move(*client), *file);
    });
  }

  /// A dial that has not sent its request yields to the peer's. If both have sent theirs, that of
  /// the lower rank wins.
  bool refuses(int peer) const {
    const auto own = dials_.find(peer);
    return connected_[peer] ||
           (own != dials_.end() && own->second->awaits_answer() && setup_.rank < peer);
  }

  void answer(int peer, Socket socket, const Descriptor& file) {
    if (refuses(peer)) return;
    std::shared_ptr<SharedSegment> segment;
    if (file && is_same_user(socket) && segments_ < kMaxSegmentsOfRank)
      segment = SharedSegment::map(file, ring_size_);
    const DialAnswer reply = segment ? DialAnswer::WithSegment : DialAnswer::SocketOnly;
    write_bytes(socket, std::string(1, static_cast<char>(reply)));
    hand_over(peer, std::move(socket), std::move(segment));
  }

  void hand_over(int peer, Socket socket, std::shared_ptr<SharedSegment> segment) {
    connected_[peer] = true;
    segments_ += segment ? 1 : 0;
    if (const auto own = dials_.extract(peer)) own.mapped()->cancel();
    handler_(peer, std::move(socket), std::move(segment));
  }

  asio::io_context& io_;
  ProcessDialerSetup setup_;
  std::size_t ring_size_;
  std::size_t segments_ = 0;
  Handler handler_;
  std::vector<bool> connected_;                         // By peer.
  std::map<int, std::shared_ptr<OutgoingDial>> dials_;  // Those under way, by peer.
  std::optional<HandshakeAcceptor> tcp_acceptor_;
  std::optional<HandshakeAcceptor> unix_acceptor_;
};

}  // namespace

std::unique_ptr<Dialer> make_process_dialer(asio::io_context& io, ProcessDialerSetup setup) {
  return std::make_unique<ProcessDialer>(io, std::move(setup));
}

}  // namespace rankwise::tcp
