#include "processes.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <system_error>
#include <utility>

namespace rankwise::cli {
namespace {

using Clock = std::chrono::steady_clock;

/// From a failure to SIGTERM, and from there to SIGKILL.
constexpr std::chrono::seconds kGrace{3};

/// Runs in the child of a fork, which is safe because this program has one thread.
[[noreturn]] void become(std::vector<std::string> command, const Variables& variables,
                         const sigset_t& mask, pid_t parent, int report) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  sigprocmask(SIG_SETMASK, &mask, nullptr);
  for (const auto& [name, value] : variables) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
  std::vector<char*> arguments(command.size() + 1, nullptr);
  for (std::size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  execvp(arguments.front(), arguments.data());
  const int error = errno;
  _exit(write(report, &error, sizeof(error)) > 0 ? 127 : 126);
}

pid_t spawn(const std::vector<std::string>& command, const Variables& variables,
            const sigset_t& mask) {
  const auto failure = [&](int error) {
    return std::system_error(error, std::generic_category(), "cannot start " + command.front());
  };
  std::array<int, 2> report{};  // Closed by a successful exec; otherwise it carries errno.
  if (pipe2(report.data(), O_CLOEXEC) != 0) throw failure(errno);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) become(command, variables, mask, parent, report[1]);
  int error = child < 0 ? errno : 0;
  close(report[1]);
  const bool failed = child < 0 || read(report[0], &error, sizeof(error)) > 0;
  close(report[0]);
  if (failed) throw failure(error);
  return child;
}

class Supervisor {
 public:
  Supervisor() {
    sigemptyset(&watched_);
    for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP}) {
      struct sigaction inherited{};
      sigaction(signal, nullptr, &inherited);
      if (signal == SIGCHLD || inherited.sa_handler != SIG_IGN)
        sigaddset(&watched_, signal);  // nohup
    }
    std::signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &watched_, &original_mask_);
  }

  void start(int rank, const std::vector<std::string>& command, const Variables& variables) {
    ranks_[spawn(command, variables, original_mask_)] = rank;
  }

  int wait() {
    while (!ranks_.empty()) {
      siginfo_t info{};
      const timespec tick{.tv_sec = 0, .tv_nsec = 100'000'000};
      const int signal =
          escalation_ ? sigtimedwait(&watched_, &info, &tick) : sigwaitinfo(&watched_, &info);
      if (signal == SIGCHLD) {
        reap(info.si_pid);  // Of several that have ended, the signal names the first.
        while (reap(-1)) {
        }
      } else if (signal > 0) {
        interrupted(signal, /*from_terminal=*/info.si_code == SI_KERNEL && signal == SIGINT);
      }
      if (escalation_ && Clock::now() >= *escalation_) {
        stopping_ = true;
        send(std::exchange(next_signal_, SIGKILL));
        escalation_ = Clock::now() + kGrace;
      }
    }
    return status_;
  }

 private:
  bool reap(pid_t which) {
    int outcome = 0;
    const pid_t child = waitpid(which, &outcome, WNOHANG);
    if (child <= 0) return false;
    const auto rank = ranks_.extract(child);
    if (rank.empty() || outcome == 0 || stopping_) return true;

    const bool killed = WIFSIGNALED(outcome);
    const int status = killed ? 128 + WTERMSIG(outcome) : WEXITSTATUS(outcome);
    fmt::print(stderr, "rankwise: rank {} (process {}) {}\n", rank.mapped(), child,
               killed ? fmt::format("was ended by a signal: {}", strsignal(WTERMSIG(outcome)))
                      : fmt::format("exited with status {}", status));
    if (status_ == 0) escalation_ = Clock::now() + kGrace;
    // A killed rank's sockets close before it is reaped, so those who report it may end first.
    if (status_ == 0 || (killed && status_ < 128)) status_ = status;
    return true;
  }

  /// The ranks may take their time, say to save a checkpoint, until they are interrupted again. A
  /// repeat within a second is the same interruption: `timeout`, for one, signals twice.
  void interrupted(int signal, bool from_terminal) {
    if (interruption_) {
      if (Clock::now() - *interruption_ > std::chrono::seconds(1)) send(SIGKILL);
      return;
    }
    interruption_ = Clock::now();
    stopping_ = true;
    if (status_ == 0) status_ = 128 + signal;
    if (!from_terminal) send(signal);  // A terminal signals the ranks itself.
  }

  void send(int signal) const {
    for (const auto& [child, rank] : ranks_) kill(child, signal);
  }

  sigset_t watched_{};
  sigset_t original_mask_{};
  std::map<pid_t, int> ranks_;
  int status_ = 0;
  bool stopping_ = false;  // Ranks that end from now on were told to.
  std::optional<Clock::time_point> interruption_;
  std::optional<Clock::time_point> escalation_;
  int next_signal_ = SIGTERM;
};

}  // namespace

int supervise(const std::vector<std::string>& command, int ranks,
              const std::function<Variables(int rank)>& variables_of) {
  Supervisor supervisor;
  for (int rank = 0; rank < ranks; ++rank) supervisor.start(rank, command, variables_of(rank));
  return supervisor.wait();
}

}  // namespace rankwise::cli
