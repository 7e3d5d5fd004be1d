#include "tcp_rank.hpp"

#include <algorithm>
#include <atomic>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <thread>

#include "connection.hpp"
#include "driver.hpp"
#include "rankwise/detail/stalls.hpp"

namespace rankwise::tcp {
namespace {

using Clock = std::chrono::steady_clock;

/// A waiting caller polls this long after each event before it sleeps, if it has a core to itself.
constexpr std::chrono::microseconds kSpin{100};

constexpr std::chrono::milliseconds kLookInterval{1};

/// How much of one peer's early data a rank buffers: 16 MiB for all of them, within bounds.
std::uint64_t window_bytes(std::size_t peers) {
  return std::clamp<std::uint64_t>((16 << 20) / std::max<std::size_t>(peers, 1), 16 << 10, 4 << 20);
}

class TcpRank final : public CommunicationPrimitive {
 public:
  explicit TcpRank(Mesh mesh)
      : io_(std::move(mesh.io)),
        control_(std::move(mesh.control)),
        spins_(std::cmp_less_equal(mesh.ranks_on_host, std::thread::hardware_concurrency())) {
    io_->restart();
    const std::uint64_t window = window_bytes(mesh.data.size());
    for (auto& [peer, socket] : mesh.data) {
      connections_.try_emplace(peer, std::move(socket), Link(mesh.rank, peer, window, done_));
    }
    driver_.start();
  }

  void submit(std::shared_ptr<Request> request) override {
    if (driver_.has_turn()) return post(request);  // From a callback, within settle().
    Driver::Turn turn(driver_);
    post(request);
    settle();
    // A stream of sends that all finish at once would otherwise never hear of a failure.
    if (Clock::now() - last_look_ > kLookInterval) look();
    if (unfinished_ > 0 && (request->finished() || !request->blocking())) turn.leave_work_behind();
  }

  void wait(const Request& request, std::chrono::nanoseconds deadline) override {
    if (request.finished()) return;
    Driver::Turn turn(driver_);
    const auto finished = [&] { return request.finished(); };
    if (!drive_until(finished, Clock::time_point(deadline))) {
      halt(std::make_exception_ptr(detail::timeout_error(request, report())));
      drive_until(finished);
    }
    if (unfinished_ > 0) turn.leave_work_behind();
  }

  // The background thread does the work, and may need this core.
  void poll(const Request& request, std::chrono::nanoseconds /*deadline*/) override {
    if (!request.finished()) std::this_thread::yield();
  }

  void abort(std::exception_ptr cause) override {
    const Driver::Turn turn(driver_);
    halt(cause);
    drive_until([&] { return control_->has_verdict(); });
  }

  std::exception_ptr failure() const override { return failed_ ? control_->failure() : nullptr; }

  void close() override {
    const Driver::Turn turn(driver_);
    step([&] {
      for (auto& [peer, connection] : connections_) {
        connection.link().say_goodbye();
        connection.flush();
      }
    });
    drive_until([&] {
      return halted_ || std::ranges::all_of(connections_, [](const auto& entry) {
               return entry.second.link().finished();
             });
    });
    if (!halted_) control_->report_finished();
    drive_until([&] { return control_->has_verdict(); });
  }

 private:
  void post(const std::shared_ptr<Request>& request) {
    for (const Operation& call : request->operations()) {
      ++unfinished_;
      if (halted_) {
        doomed_.push_back({request, &call});
        continue;
      }
      attempt([&] {
        Connection& connection = connections_.at(call.group->global_rank(call.peer));
        connection.link().post({request, &call});
        connection.flush();
      });
    }
  }

  template <class Work>
  void attempt(Work work) {
    try {
      work();
    } catch (...) {
      halt(std::current_exception());
    }
  }

  template <class Work>
  void step(Work work) {
    attempt(work);
    settle();
  }

  /// Handles the events that are there, but not a busy connection's endless supply.
  void look() {
    std::size_t handled = 1;
    for (std::size_t left = 2 * connections_.size() + 8; left > 0 && handled > 0; --left) {
      step([&] { handled = io_->poll_one(); });
    }
    last_look_ = Clock::now();
  }

  /// False if the deadline comes first.
  template <class Condition>
  bool drive_until(Condition done, Clock::time_point deadline = Clock::time_point::max()) {
    settle();
    Clock::time_point last_event = Clock::now();
    while (!done()) {
      const Clock::time_point time = Clock::now();
      if (time >= deadline) return false;
      last_look_ = time;
      step([&] {
        const bool spin = spins_ && time - last_event < kSpin;
        if ((spin ? io_->poll_one() : io_->run_one_until(deadline)) > 0) last_event = Clock::now();
      });
    }
    return true;
  }

  /// Ends all traffic. The transfers fail once the ranks have agreed on the cause.
  void halt(const std::exception_ptr& cause) {
    if (std::exchange(halted_, true)) return;
    for (auto& [peer, connection] : connections_) {
      connection.stop();
      for (Transfer& transfer : connection.link().drain()) doomed_.push_back(std::move(transfer));
    }
    if (!control_->has_verdict()) control_->report_failure(cause);
  }

  /// Runs the callbacks of finished transfers. Links only queue them, so no link is ever
  /// re-entered.
  void settle() {
    complete_all(done_, nullptr);
    if (const std::exception_ptr& cause = control_->failure()) {
      failed_ = true;
      halt(cause);
      complete_all(doomed_, cause);
    }
  }

  /// A callback may add to the list.
  void complete_all(std::vector<Transfer>& transfers, const std::exception_ptr& error) {
    while (!transfers.empty()) {
      for (const Transfer& transfer : std::exchange(transfers, {})) {
        --unfinished_;
        transfer.request->complete(error);
      }
    }
  }

  /// This rank's own report. Each call is held up by the peers of its current round.
  detail::Reports report() const {
    std::map<const Operation*, std::vector<int>> peers;
    for (const auto& [peer, connection] : connections_) {
      for (const Transfer& transfer : connection.link().pending()) {
        peers[transfer.call->part_of != nullptr ? transfer.call->part_of : transfer.call].push_back(
            peer);
      }
    }
    detail::Reports reports;
    for (const auto& [call, held_by] : peers) {
      detail::OpenCall open = detail::open_call(*call, /*awaited=*/true);
      open.held_by = held_by;
      reports[open.call.rank].calls.push_back(open);
    }
    return reports;
  }

  std::unique_ptr<asio::io_context> io_;
  asio::executor_work_guard<asio::io_context::executor_type> busy_{io_->get_executor()};
  std::unique_ptr<Control> control_;
  bool spins_;
  Clock::time_point last_look_;
  bool halted_ = false;
  std::atomic<bool> failed_ = false;  // Lets failure() read the verdict without the turn.
  std::size_t unfinished_ = 0;
  std::vector<Transfer> done_;
  std::vector<Transfer> doomed_;
  std::map<int, Connection> connections_;
  // Last, so that its thread ends first.
  Driver driver_{[this] { step([&] { io_->run_one(); }); }, [this] { asio::post(*io_, [] {}); }};
};

}  // namespace

std::unique_ptr<CommunicationPrimitive> make_rank(Mesh mesh) {
  return std::make_unique<TcpRank>(std::move(mesh));
}

}  // namespace rankwise::tcp
