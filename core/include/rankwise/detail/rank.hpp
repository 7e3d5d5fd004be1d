#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "rankwise/config.hpp"
#include "rankwise/detail/launcher.hpp"
#include "rankwise/detail/own_streams.hpp"
#include "rankwise/detail/tracer.hpp"
#include "rankwise/primitive.hpp"
#include "rankwise/process_group.hpp"

namespace rankwise::detail {

/// The state behind a CommHandle.
struct Pending {
  std::uint64_t id = 0;
  std::shared_ptr<Request> request;  ///< Null once waited for.
  /// For test(). It starts anew whenever another call has finished in between.
  std::optional<std::chrono::nanoseconds> deadline;
  std::uint64_t finished_calls = 0;
  std::exception_ptr error;
};

/// One rank's life in a world, shared by its groups and handles. It owns the backend, and keeps the
/// rules that are the same on all: timeouts, one first cause, and no use after the end.
class Rank : public std::enable_shared_from_this<Rank> {
 public:
  /// `everyone` is 0, 1, 2 ...: one list serves all the ranks of a process.
  Rank(std::unique_ptr<CommunicationPrimitive> primitive, const Config& config, int rank,
       std::shared_ptr<const std::vector<int>> everyone,
       const std::shared_ptr<Listeners>& listeners);

  /// Called once.
  ProcessGroup make_world();

  void call(std::vector<Operation> operations);
  CommHandle start(std::vector<Operation> operations);

  /// These leave the outcome in `pending`.
  void wait(Pending& pending);
  void wait(Pending& pending, const Stream& stream);
  void poll(Pending& pending);
  /// Its handle is gone. That waits, unless a stream does; or ends the world, if `unwinding`.
  void drop(Pending& pending, bool unwinding);

  /// Streams with no work of their own, which turn the program's events into a place in a stream
  /// before a call, and back after it.
  Stream& entry_stream(Device device) { return entry_streams_.on(device); }
  const Stream& exit_stream(Device device) { return exit_streams_.on(device); }

  void elapse(std::chrono::nanoseconds duration);
  /// False after the end too.
  bool traced() const { return tracer_ != nullptr; }
  void end_span(std::string name, std::chrono::nanoseconds start);

  /// An exception has ended this rank: ends the world with a PeerError that blames it.
  void fail(std::string_view reason);
  /// Waits for this rank's calls and then for the other ranks, and frees the backend. Returns the
  /// world's first cause, if it failed.
  std::exception_ptr close();

  /// The first cause is what this rank gave to fail().
  bool caused_failure() const;

  /// Throws a UsageError after the end.
  CommunicationPrimitive& primitive() const;
  bool simulated() const { return simulated_; }
  const Placement& placement() const { return placement_; }
  std::uint64_t unused_group_id() const { return unused_group_id_; }
  void note_group(std::uint64_t id) { unused_group_id_ = id + 1; }

 private:
  void release_handed_over();
  /// Ends the world if the program's callback has thrown.
  void heed_tracer();
  Pending submit(std::vector<Operation> operations, bool blocking);
  bool conflicts_in_flight(const std::vector<Operation>& operations) const;
  void give_up(std::string_view reason);
  /// The rank has been blocked since `start`.
  void wait_until(Pending& pending, std::chrono::nanoseconds start,
                  std::chrono::nanoseconds deadline);

  std::unique_ptr<CommunicationPrimitive> primitive_;
  std::unique_ptr<Tracer> tracer_;  // Null if nobody listens.
  int rank_;
  std::shared_ptr<const std::vector<int>> everyone_;
  std::chrono::nanoseconds timeout_;
  bool check_finite_;
  bool simulated_;
  Placement placement_;
  OwnStreams entry_streams_;
  OwnStreams exit_streams_;
  std::uint64_t unused_group_id_ = 1;
  std::uint64_t handles_ = 0;
  std::map<std::uint64_t, std::shared_ptr<Pending>> unwaited_;
  std::map<std::uint64_t, std::shared_ptr<Pending>> handed_over_;
  std::uint64_t finished_calls_ = 0;
  bool gave_up_ = false;
  std::exception_ptr failure_;  // Kept from the primitive at the end.
};

}  // namespace rankwise::detail
