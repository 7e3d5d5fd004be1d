// This file implements tcp_member.hpp. A thread of its own runs the membership protocol, so that a
// process answers its peers and newcomers while its program computes. The world of each generation
// starts as any other does, at a port of its rank 0, and under a job id of its own. So a process of
// an earlier generation cannot connect to it.

#include "rankwise/detail/tcp_member.hpp"

#include <fmt/format.h>

#include <boost/asio/post.hpp>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "handshake/secret_file.hpp"
#include "membership/member_network.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/config/launcher_files.hpp"
#include "rankwise/detail/membership/generation.hpp"
#include "rankwise/detail/membership/membership.hpp"
#include "rankwise/detail/membership_file.hpp"
#include "rankwise/detail/util/descriptor_limit.hpp"
#include "socket/failure.hpp"

namespace rankwise::tcp {
namespace {

using detail::Decision;

/// The protocol repeats its messages this often within its shortest time limit.
constexpr int kTicksPerPatience = 10;

detail::Membership::Time protocol_time() { return Clock::now().time_since_epoch(); }

class TcpMember final : public detail::MembershipClient {
 public:
  TcpMember(const Config& job, const detail::RendezvousInfo& rendezvous, bool founder,
            ConnectRank connect_rank)
      : job_(job),
        job_id_(rendezvous.job),
        has_own_id_(rendezvous.job_is_unique),
        local_rank_(detail::place(job, job.rank.value()).local_rank),
        founder_(founder),
        connect_rank_(std::move(connect_rank)),
        network_(io_, job, rendezvous, file_.process(), network_handlers()),
        membership_(job, {network_.own_address().text(), founder ? *job.rank : detail::kNewcomer},
                    [this](const std::string& address, const detail::MembershipMessage& message) {
                      asio::post(io_, [=, this] { network_.send(address, message); });
                    }) {
    io_.restart();
    schedule_tick();
    thread_ = std::thread(&TcpMember::serve, this);
  }

  ~TcpMember() override {
    asio::post(io_, [this] { stopping_ = true; });
    thread_.join();
  }

  Decision decide(const detail::Report& report) override {
    std::unique_lock lock(mutex_);
    membership_.report(report, protocol_time());
    changed_.wait(lock, [&] { return error_ || membership_.decision(); });
    if (error_) std::rethrow_exception(error_);
    Decision decision = membership_.decision().value();
    if (decision.kind == Decision::Kind::Next) {
      view_ = decision.view;
      if (own_rank() == 0) file_.write_members(view_);
    } else if (decision.kind != Decision::Kind::Dropped) {
      file_.write_end(founder_);
      if (view_.number < 0 && !rendezvous_failure_.empty())
        decision.reason += fmt::format(" (the rendezvous is at {})", rendezvous_failure_);
    }
    return decision;
  }

  std::shared_ptr<detail::Rank> connect() override {
    const MemberAddress root = MemberAddress::parse(view_.members.front().address);
    Config config = detail::config_of_generation(job_, view_);
    config.rank = own_rank();
    config.tcp.address = detail::format_address({root.host, root.world_port});
    config.tcp.job = fmt::format("{} generation {} of {}", job_id_, view_.number, root.token);
    config.generation = {local_rank_, [this] { require_generation(); }};
    try {
      std::shared_ptr<detail::Rank> rank = connect_rank_(config);
      const std::scoped_lock lock(mutex_);
      membership_.world_started();
      return rank;
    } catch (const TimeoutError&) {
      std::rethrow_exception(detail::timeout_as_loss(std::current_exception()));
    }
  }

  bool has_newcomers(std::chrono::nanoseconds /*now*/) override {
    const std::scoped_lock lock(mutex_);
    return membership_.has_newcomers(protocol_time());
  }

 private:
  int rank_of(auto field, const auto& value) const {
    return static_cast<int>(std::ranges::find(view_.members, value, field) - view_.members.begin());
  }
  int own_rank() const { return rank_of(&detail::Peer::address, network_.own_address().text()); }

  /// Throws if the world of `view_` can no longer start.
  void require_generation() {
    const std::scoped_lock lock(mutex_);
    const std::optional<std::vector<int>> dead = membership_.why_generation_ended();
    if (!dead) return;
    for (const int id : *dead) {
      const int rank = rank_of(&detail::Peer::id, id);
      if (rank < std::ssize(view_.members)) throw lost_peer_error(rank, asio::error::eof);
    }
    throw detail::MembershipChange("a rank was lost before the world had started");
  }

  /// A founder that finds the job running becomes a newcomer. Without an id that is the job's
  /// alone, it may have found another job, so it throws instead.
  void require_own_job(const detail::MembershipMessage& message) const {
    if (!founder_ || has_own_id_ || view_.number >= 0 || membership_.decision() ||
        message.kind != detail::MembershipMessage::Kind::Decided || !message.view ||
        std::ranges::count(message.view->members, network_.own_address().text(),
                           &detail::Peer::address) > 0) {
      return;
    }
    throw ConfigError(fmt::format(
        "an elastic job runs without this process at the same rendezvous; set {}=1 to join it, or "
        "give each job a MASTER_PORT of its own",
        detail::kJoinVariable));
  }

  /// Runs `work` on the protocol, and wakes the program if that has led to a decision.
  void update(const std::function<void()>& work) {
    const std::scoped_lock lock(mutex_);
    work();
    if (error_ || membership_.decision()) changed_.notify_one();
  }

  MemberNetwork::Handlers network_handlers() {
    return {[this](const detail::MembershipMessage& message) {
              update([&] {
                require_own_job(message);
                membership_.receive(message, protocol_time());
              });
            },
            [this](const std::string& address) {
              update([&] { membership_.refused(address, protocol_time()); });
            },
            [this] {
              const std::scoped_lock lock(mutex_);
              return membership_.takes_part();
            }};
  }

  void schedule_tick() {
    ticker_.expires_after(job_.intervals.survey / kTicksPerPatience);
    ticker_.async_wait([this](const ErrorCode& /*error*/) {
      schedule_tick();
      update([this] { tick(); });
    });
  }

  void tick() {
    rendezvous_failure_ = network_.rendezvous_failure();
    if (view_.number < 0 && membership_.takes_part()) {
      for (const int id : file_.read_deaths()) membership_.founder_died(id, protocol_time());
    }
    if (membership_.needs_ticks()) membership_.tick(protocol_time());
    if (!membership_.takes_part()) {
      network_.release_rendezvous();
    } else if (view_.number >= 0) {
      network_.hold_rendezvous();
    }
  }

  void serve() {
    try {
      run_until(io_, Deadline::max(), [this] { return stopping_; });
      // The last messages tell the others that the job has ended.
      run_until(io_, Clock::now() + job_.intervals.survey,
                [this] { return !network_.is_dialling(); });
    } catch (...) {
      update([this] { error_ = as_backend_error(std::current_exception(), job_.rank.value()); });
    }
  }

  Config job_;
  std::string job_id_;
  bool has_own_id_;
  int local_rank_;
  bool founder_;
  ConnectRank connect_rank_;
  MembershipFile file_;

  // Only `thread_` uses these four.
  asio::io_context io_{1};
  MemberNetwork network_;
  Timer ticker_{io_};
  bool stopping_ = false;

  std::mutex mutex_;  // Guards the next four. Only the program's thread writes `view_`.
  detail::Membership membership_;
  detail::View view_;
  std::string rendezvous_failure_;
  std::exception_ptr error_;
  std::condition_variable changed_;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<detail::MembershipClient> make_member(const Config& job, bool founder,
                                                      ConnectRank connect_rank) {
  detail::RendezvousInfo rendezvous = detail::find_rendezvous(job);
  // The port is that of torchrun's store, through which only rank 0 could be found.
  if (rendezvous.is_store) rendezvous.ports = detail::ports_for_job(rendezvous.job);
  if (rendezvous.secret.empty()) rendezvous.secret = read_secret_file();
  // A leader has a connection to each member and from each, beside those of its world.
  detail::raise_descriptor_limit(std::int64_t{4} * job.world_size.value());
  try {
    return std::make_unique<TcpMember>(job, rendezvous, founder, std::move(connect_rank));
  } catch (const boost::system::system_error& error) {
    throw BackendError(fmt::format("cannot connect the ranks: {}", error.what()));
  }
}

}  // namespace rankwise::tcp
