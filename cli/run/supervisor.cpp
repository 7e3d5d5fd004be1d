// Implements the supervisor as one poll loop over a signalfd and the pipes of the ranks' output.

#include "run/supervisor.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <list>
#include <set>
#include <utility>

#include "rankwise/detail/config/launcher.hpp"
#include "rankwise/detail/config/launcher_files.hpp"
#include "rankwise/detail/util/descriptor_limit.hpp"
#include "rankwise/preemption.hpp"
#include "run/elastic_job.hpp"
#include "run/output_relay.hpp"
#include "run/shared_file.hpp"
#include "util/files.hpp"

namespace rankwise::cli {
namespace {

using detail::Descriptor;
using Clock = std::chrono::steady_clock;

/// The time from a rank's failure, or from the end of an elastic job, until the others get SIGTERM,
/// and from then until SIGKILL.
constexpr std::chrono::seconds kGracePeriod{3};

/// Returns the signal mask that this program was started with. The ranks get the same mask.
const sigset_t& original_mask() {
  static const sigset_t kMask = [] {
    sigset_t mask{};
    sigprocmask(SIG_BLOCK, nullptr, &mask);
    return mask;
  }();
  return kMask;
}

/// Returns the limit of descriptors that this program was started with. The ranks get that one,
/// because a program that calls select() relies on it.
const rlimit& original_descriptor_limit() {
  static const rlimit kOriginal = [] {
    rlimit original{};
    getrlimit(RLIMIT_NOFILE, &original);
    return original;
  }();
  return kOriginal;
}

bool any_pending(std::initializer_list<int> signals) {
  sigset_t pending{};
  sigpending(&pending);
  return std::ranges::any_of(signals,
                             [&](int signal) { return sigismember(&pending, signal) == 1; });
}

/// Blocks the signals that the supervisor handles, and returns a signalfd for them. Except for
/// SIGCHLD, a signal that was ignored at the start, as under nohup, stays ignored.
Descriptor watch_signals() {
  original_mask();
  sigset_t watched{};
  sigemptyset(&watched);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGUSR1, SIGUSR2}) {
    struct sigaction inherited{};
    sigaction(signal, nullptr, &inherited);
    if (signal == SIGCHLD || inherited.sa_handler != SIG_IGN) sigaddset(&watched, signal);
  }
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &watched, nullptr);
  return {signalfd(-1, &watched, SFD_CLOEXEC), "cannot watch signals"};
}

/// Returns the status that a shell would report.
int status_of(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

std::string describe_end(int wait_status) {
  if (WIFSIGNALED(wait_status))
    return fmt::format("was ended by a signal: {}", strsignal(WTERMSIG(wait_status)));
  if (WEXITSTATUS(wait_status) == kPreemptedStatus)
    return fmt::format("was preempted, and exited with status {}", kPreemptedStatus);
  return fmt::format("exited with status {}", WEXITSTATUS(wait_status));
}

class Supervisor {
 public:
  explicit Supervisor(const Processes& processes) : processes_(processes) {
    // Each rank's output takes two descriptors.
    detail::raise_descriptor_limit(std::int64_t{2} * processes.ranks);
    adopt_orphans();
    if (processes.elastic) elastic_.emplace(processes.ranks, processes.max_replacements);
  }
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor() { kill_children(inherited_children_); }

  /// `number` is the rank too, unless the process is a replacement.
  void start(int number, int rank) {
    Child child{processes_.command, processes_.variables_of(rank), original_mask(),
                original_limit_};
    child.variables[detail::kBlameVariable] = blame_file_.path();
    child.variables[detail::kSavedVariable] = saved_file_.path();
    if (elastic_) {
      child.variables[detail::kMembershipFileVariable] = membership_file_.path();
      child.variables[detail::kProcessVariable] = std::to_string(number);
      if (number != rank) child.variables[detail::kJoinVariable] = "1";
    }
    const auto interrupted = [this] {
      return interrupted_at_ || any_pending({SIGINT, SIGTERM, SIGHUP});
    };
    std::vector<Descriptor> write_ends;
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
      if (!processes_.prefix_output) break;
      write_ends.push_back(
          relays_.emplace_back(fmt::format("[{}] ", rank), stream, interrupted).take_write_end());
      child.redirections[stream] = write_ends.back().number();
    }
    running_[spawner_.spawn(child)] = {number, rank};
  }

  JobResult wait() {
    while (!running_.empty()) {
      handle_events();
      if (elastic_) follow_elastic_job();
      if (next_signal_at_ && Clock::now() >= *next_signal_at_) stop_processes();
    }
    const int status = final_status();
    // A process that has died of a forwarded signal did not fail by itself.
    const bool signalled = interrupted_at_ || forwarded_.contains(status - 128);
    if (signalled && status != kPreemptedStatus && has_orphans()) {
      print_note(
          "the ranks have left processes behind, which are killed; a script passes signals on to "
          "its program only if it starts it with exec");
    }
    return {status, /*told_to_end=*/signalled || status == kPreemptedStatus};
  }

 private:
  struct Running {
    int number = 0;
    int rank = 0;
    bool told_to_stop = false;  // If so, its exit is no failure.
  };

  bool has_orphans() const {
    return std::ranges::any_of(children(), [&](pid_t child) {
      return std::ranges::count(inherited_children_, child) == 0;
    });
  }

  void handle_events() {
    std::vector<pollfd> watched{{signals_.number(), POLLIN, 0}};
    for (const OutputRelay& relay : relays_) watched.push_back({relay.read_end(), POLLIN, 0});
    // The membership file cannot be polled for new lines, so it is read periodically.
    poll(watched.data(), watched.size(), next_signal_at_ || elastic_ ? 100 : -1);
    std::size_t next = 1;
    relays_.remove_if(
        [&](OutputRelay& relay) { return watched[next++].revents != 0 && !relay.forward_some(); });

    signalfd_siginfo info{};
    if (watched.front().revents == 0 || read(signals_.number(), &info, sizeof(info)) <= 0) return;
    const auto signal = static_cast<int>(info.ssi_signo);
    if (signal == SIGCHLD) {
      // If several children have ended, the signal names the first, so that one is reaped first.
      reap(static_cast<pid_t>(info.ssi_pid));
      while (reap(-1)) {
      }
    } else if (signal == SIGUSR1 || signal == SIGUSR2) {
      forwarded_.insert(signal);
      signal_all(signal);
    } else if (signal != SIGPIPE) {
      // SIGPIPE needs no handling. The relay that caused it has closed its pipe, so the rank gets
      // a SIGPIPE of its own when it next writes.
      handle_interruption(signal, /*from_terminal=*/info.ssi_code == SI_KERNEL && signal == SIGINT);
    }
  }

  bool reap(pid_t which) {
    int wait_status = 0;
    const pid_t child = waitpid(which, &wait_status, WNOHANG);
    if (child <= 0) return false;
    const auto entry = running_.extract(child);
    if (entry.empty()) return true;
    const Running& process = entry.mapped();
    const int status = status_of(wait_status);
    const bool counts = !process.told_to_stop || status == kPreemptedStatus;
    if (elastic_) {
      membership_file_.append(fmt::format("died {}\n", process.number));
      elastic_->read(membership_file_.read_new());
      elastic_->exited(process.number, counts ? std::optional(status) : std::nullopt);
    }
    if (status != 0 && counts) note_failure(child, process, wait_status);
    return true;
  }

  void note_failure(pid_t child, const Running& process, int wait_status) {
    spawner_.require_started(processes_.command.front());
    const int status = status_of(wait_status);
    // All ranks of a preempted job end alike, so only the first is named.
    if (status != kPreemptedStatus || !std::exchange(any_preempted_, true)) {
      print_note(fmt::format(
          "{} (process {}) {}",
          processes_.simulated ? "the simulation" : fmt::format("rank {}", process.rank), child,
          describe_end(wait_status)));
    }
    failures_[process.number] = status;
    if (first_status_ == 0) first_status_ = status;
    // Once the world has saved and ended, no rank waits for another, so each may take its time.
    has_saved_ |= !saved_file_.read_new().empty();
    if (status == kPreemptedStatus && has_saved_) return;
    if (!elastic_ && !interrupted_at_ && !next_signal_at_)
      next_signal_at_ = Clock::now() + kGracePeriod;
  }

  /// Replaces the lost processes, and begins the grace period once the job is over.
  void follow_elastic_job() {
    elastic_->read(membership_file_.read_new());
    if (!elastic_->over()) {
      next_signal_at_.reset();
      next_signal_ = SIGTERM;
    } else if (!next_signal_at_) {
      next_signal_at_ = Clock::now() + kGracePeriod;
    }
    if (interrupted_at_) return;
    const ElasticJob::Actions actions = elastic_->next_actions();
    for (auto& [child, process] : running_) {
      if (std::ranges::count(actions.kill, process.number) == 0) continue;
      print_note(fmt::format("rank {} (process {}) was dropped from the job, and is killed",
                             process.rank, child));
      process.told_to_stop = true;
      kill(child, SIGKILL);
    }
    for (const ElasticJob::Replacement& replacement : actions.start) {
      print_note(fmt::format("replacement {} of {} starts for rank {}", replacement.count,
                             processes_.max_replacements, replacement.rank));
      start(replacement.process, replacement.rank);
    }
  }

  void stop_processes() {
    for (auto& [child, process] : running_) {
      if (elastic_ && elastic_->is_finishing(process.number)) continue;
      process.told_to_stop = true;
      kill(child, next_signal_);
    }
    next_signal_ = SIGKILL;
    next_signal_at_ = Clock::now() + kGracePeriod;
  }

  int final_status() {
    if (interrupted_at_ && any_preempted_) return kPreemptedStatus;
    int status = elastic_ ? elastic_->status() : first_status_;
    // The processes' ends after an interruption are not counted, so none of them has finished.
    if (interruption_ != 0 && (elastic_ || status == 0)) return 128 + interruption_;
    if (status == 0 || status == kPreemptedStatus) return status;
    // All ranks fail at about the same time, and the one that caused the failure may end last. The
    // status therefore comes from the first process that was blamed in the blame file.
    const std::string blames = blame_file_.read_new();
    if (int blamed = 0; blames.size() >= sizeof(blamed)) {
      std::memcpy(&blamed, blames.data(), sizeof(blamed));
      if (failures_.contains(blamed)) status = failures_[blamed];
    }
    return status;
  }

  /// Forwards the first interruption to the ranks. They may then take their time, for example to
  /// save a checkpoint, until a second interruption kills them. A repeat within a second counts as
  /// the same interruption, because `timeout`, for one, signals twice.
  void handle_interruption(int signal, bool from_terminal) {
    if (interrupted_at_) {
      if (Clock::now() - *interrupted_at_ > std::chrono::seconds(1)) signal_all(SIGKILL);
      return;
    }
    interrupted_at_ = Clock::now();
    interruption_ = signal;
    for (auto& [child, process] : running_) {
      process.told_to_stop = true;
      // The terminal has already signalled the ranks in this process's Unix process group.
      if (!from_terminal || getpgid(child) != getpgrp()) kill(child, signal);
    }
    signal_all(SIGCONT);  // A stopped rank handles the signal only once it runs again.
  }

  void signal_all(int signal) const {
    for (const auto& [child, process] : running_) kill(child, signal);
  }

  const Processes& processes_;
  rlimit original_limit_ = original_descriptor_limit();
  Spawner spawner_;
  Descriptor signals_ = watch_signals();
  SharedFile blame_file_{"rankwise-blame"};
  SharedFile saved_file_{"rankwise-saved"};
  SharedFile membership_file_{"rankwise-membership"};
  std::optional<ElasticJob> elastic_;
  // The children of a shell that exec replaced with this process. They are left running.
  std::vector<pid_t> inherited_children_ = children();
  std::map<pid_t, Running> running_;
  std::map<int, int> failures_;  // The exit status of each process that failed, by its number.
  int first_status_ = 0;
  bool any_preempted_ = false;
  bool has_saved_ = false;
  std::set<int> forwarded_;  // Which of SIGUSR1 and SIGUSR2 have been forwarded.
  int interruption_ = 0;
  std::optional<Clock::time_point> interrupted_at_;
  std::optional<Clock::time_point> next_signal_at_;
  int next_signal_ = SIGTERM;
  // This member is last, because the relays use `interrupted_at_` until they are destroyed.
  std::list<OutputRelay> relays_;
};

}  // namespace

JobResult supervise(const Processes& processes) {
  Supervisor supervisor(processes);
  for (int rank = 0; rank < processes.ranks; ++rank) {
    // A terminal's SIGINT does not reach processes that start after it.
    if (any_pending({SIGINT})) return {128 + SIGINT, /*told_to_end=*/true};
    supervisor.start(rank, rank);
  }
  return supervisor.wait();
}

}  // namespace rankwise::cli
