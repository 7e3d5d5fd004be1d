// These tests feed the TCP backend's parsers with valid bytes that are then damaged at random. Each
// parser must either carry on or throw an Error. The sanitizers catch anything else.

#include <sys/socket.h>

#include "backends/tcp/tcp_job.hpp"
#include "backends/tcp/transfers.hpp"
#include "bootstrap/torch_store.hpp"
#include "control/coordinator.hpp"
#include "data/socket_transport.hpp"
#include "fuzzing.hpp"
#include "handshake/handshake.hpp"
#include "socket/message.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("fuzz");

/// Two connected sockets. `near` yields the given bytes and then end-of-file, and accepts writes.
struct SocketPair {
  explicit SocketPair(const std::string& bytes) {
    std::array<int, 2> ends{};
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    near.assign(asio::ip::tcp::v4(), ends[0]);
    far.assign(asio::ip::tcp::v4(), ends[1]);
    tcp::write_bytes(far, bytes);
    far.shutdown(tcp::Socket::shutdown_send);
  }

  asio::io_context io;
  tcp::Socket near{io};
  tcp::Socket far{io};
};

/// Returns a sender's frames of every kind, as they would reach receive_frames().
std::string valid_frames() {
  Transfers made;
  tcp::TransferQueue done;
  tcp::Link sender(0, 1, 1000, done);
  sender.post(made.transfer(CallKind::Send, tensor({1, 2, 3})));
  sender.post(made.transfer(CallKind::Send, Tensor::zeros({300}), 1));
  sender.post(made.transfer(CallKind::Send, tensor({4}), 2));
  sender.begin_frame({.kind = tcp::FrameKind::Accept, .offer = 1}, "");
  sender.end_frame();
  sender.send_goodbye();
  std::string bytes;
  for (; const tcp::Frame* frame = sender.next_frame(); sender.pop_frame()) {
    bytes.append(reinterpret_cast<const char*>(&frame->header), sizeof(tcp::Header)) +=
        frame->envelope;
    bytes.append(reinterpret_cast<const char*>(frame->data.data()), frame->data.size());
  }
  return bytes;
}

/// Returns how many of three receives finish before the stream ends in an Error.
std::size_t receive_frames(const std::string& bytes) {
  SocketPair sockets(bytes);
  Transfers made;
  tcp::TransferQueue done;
  tcp::Link receiver(1, 0, 1000, done);
  const auto transport = tcp::make_socket_transport(receiver, std::move(sockets.near));
  const auto receive = [&] {
    receiver.post(made.transfer(CallKind::Recv, tensor({0, 0, 0})));
    receiver.post(made.transfer(CallKind::Recv, Tensor::zeros({300}), 1));
    while (length_of(done) < 2) sockets.io.run_one();
    receiver.post(made.transfer(CallKind::Recv, tensor({0}), 2));
    sockets.io.run();
  };
  caught<Error>(receive);
  return length_of(done);
}

TEST_CASE("damaged frames") {
  const std::string valid = valid_frames();
  REQUIRE(receive_frames(valid) == 3);
  int noticed = 0;
  for (int seed = 0; seed < fuzz_rounds(); ++seed)
    noticed += receive_frames(damaged(valid, seed)) < 3 ? 1 : 0;
  CHECK(noticed > fuzz_rounds() / 10);
}

TEST_CASE("damaged and replayed handshakes let nobody in") {
  std::string recorded;  // Holds a server's preamble, and then a real client's answer to it.
  {
    SocketPair sockets("");
    tcp::server_handshake(sockets.near, {"key"}, [](const tcp::HandshakeResult&) {});
    tcp::ErrorCode error;
    recorded = tcp::read_bytes(sockets.io, sockets.far, 64, tcp::Deadline::max(), error);
    SocketPair back(recorded);
    tcp::client_handshake(back.io, back.near, {"key"}, tcp::Deadline::max());
    recorded = tcp::read_bytes(back.io, back.far, 96, tcp::Deadline::max(), error);
    REQUIRE(!error);
  }
  int admitted = 0;
  for (int seed = 0; seed < fuzz_rounds(); ++seed) {
    const std::string bytes = seed == 0 ? recorded : damaged(recorded, seed);
    SocketPair to_server(bytes);
    tcp::server_handshake(to_server.near, {"key"}, [&](const tcp::HandshakeResult& result) {
      admitted += result.accepted() ? 1 : 0;
    });
    to_server.io.run();
    SocketPair to_client(bytes);
    admitted +=
        tcp::client_handshake(to_client.io, to_client.near, {"key"}, tcp::Deadline::max()).kind ==
                tcp::HandshakeResult::Kind::Accepted
            ? 1
            : 0;
  }
  CHECK(admitted == 0);
}

/// Returns the status of a rank that waits in a send to the other rank, and has a barrier open.
std::string status_message(int rank) {
  Operation send = transfer_call(CallKind::Send, tensor({1}));
  send.group = std::make_shared<Group>(Group{0, "world", send.group->members, rank});
  send.peer = 1 - rank;
  send.number = 1;
  const Request request({send, {.group = send.group, .number = 1}}, false);
  detail::FlightRecorder recorder;
  recorder.open(request);
  recorder.await(&request);
  return tcp::Json{
      {"status", tcp::encode_status({recorder.snapshot(), {{1 - rank, "::1", "::1"}}})}}
      .dump();
}

/// Returns the error that the coordinator announces for a timeout, once both ranks have answered
/// its survey. Returns an empty string if it refuses rank 1's `answer`.
std::string outcome_after(const std::string& answer) {
  asio::io_context io;
  std::string outcome;
  // Both answers arrive before any timer runs, so the short interval cannot make the survey
  // miss one.
  tcp::Coordinator coordinator(io, 2, 1s, {.survey = 1ms}, [&](int, const tcp::Json& message) {
    if (message.contains("failure")) outcome = message["failure"]["text"];
  });
  coordinator.receive(0, {{"overdue", "a call"}});
  coordinator.receive(0, tcp::parse_message(status_message(0)).value());
  try {
    coordinator.receive(1, tcp::parse_message(answer).value());
  } catch (const std::exception&) {
    return "";
  }
  io.run();
  return outcome;
}

TEST_CASE("damaged control messages") {
  const std::string valid = status_message(1);
  REQUIRE(outcome_after(valid).starts_with("deadlock: ranks 0 and 1"));
  int refused = 0;
  for (int seed = 0; seed < fuzz_rounds(); ++seed)
    refused += outcome_after(spoiled(valid, seed)).empty() ? 1 : 0;
  CHECK(!tcp::parse_message(R"({"rank": [1e64]})"));
  CHECK((refused > 0 && refused < fuzz_rounds()));
  CHECK(
      !tcp::parse_message("{\"a\":" + std::string(100'000, '[') + std::string(100'000, ']') + "}"));
}

TEST_CASE("damaged answers of torchrun's store") {
  const auto answer = [](const std::string& bytes) -> std::optional<std::string> {
    SocketPair sockets(bytes);
    try {
      return tcp::TorchStore(sockets.io, std::move(sockets.near), tcp::Deadline::max()).get("key");
    } catch (const BackendError&) {
      return std::nullopt;
    }
  };
  const std::string valid(
      "\0\5\0\0\0\0\0\0\0"
      "29500",
      14);
  REQUIRE(answer(valid) == "29500");
  for (int seed = 0; seed < fuzz_rounds(); ++seed)
    CHECK(answer(damaged(valid, seed)).value_or("").size() <= 1024);
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
