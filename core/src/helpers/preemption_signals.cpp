// Implements PreemptionSignals. The handler counts the signal, and calls the program's handler.

#include "helpers/preemption_signals.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

#include "rankwise/errors.hpp"

namespace rankwise::detail {
namespace {

struct SignalState {
  std::atomic<std::uint32_t> received = 0;
  std::atomic<std::uint32_t> answered = 0;
  std::atomic<int> latest = 0;
  /// The process that uses the handler. A child that it forks, such as a loader of data, does not.
  std::atomic<pid_t> process = 0;

  std::mutex mutex;  // It guards the rest. The handler reads `previous` of an installed signal.
  int users = 0;
  std::array<bool, NSIG> installed{};
  std::array<struct sigaction, NSIG> previous{};
};

constinit SignalState signal_state;

bool is_function(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void on_preemption_signal(int signal, siginfo_t* info, void* context) {
  const struct sigaction& previous = signal_state.previous[signal];
  if (signal_state.process == getpid()) {
    signal_state.latest = signal;
    ++signal_state.received;
  } else if (previous.sa_handler == SIG_DFL) {
    sigaction(signal, &previous, nullptr);
    raise(signal);
  }
  if (!is_function(previous)) return;
  (previous.sa_flags & SA_SIGINFO) != 0 ? previous.sa_sigaction(signal, info, context)
                                        : previous.sa_handler(signal);
}

struct sigaction current_action(int signal) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  return action;
}

void install_handler(int signal) {
  const struct sigaction previous = current_action(signal);
  // A handler that the program has set since may call this one, which must then not call it back.
  if (signal_state.installed[signal] && is_function(previous)) return;
  signal_state.previous[signal] = previous;
  signal_state.installed[signal] = true;
  // The program's handler keeps its mask, and its choice whether system calls are restarted.
  struct sigaction action = previous;
  action.sa_sigaction = on_preemption_signal;
  action.sa_flags =
      SA_SIGINFO |
      (is_function(previous) ? previous.sa_flags & (SA_RESTART | SA_ONSTACK) : SA_RESTART);
  sigaction(signal, &action, nullptr);
}

void require_fit_signal(int signal) {
  constexpr std::array kUnfit{SIGKILL, SIGSTOP, SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
  struct sigaction unused{};
  if (sigaction(signal, nullptr, &unused) == 0 && std::ranges::count(kUnfit, signal) == 0) return;
  throw UsageError(fmt::format(
      "watch_for_preemption: {} is no signal after which a process can go on to save", signal));
}

}  // namespace

PreemptionSignals::PreemptionSignals(std::span<const int> more_signals)
    : answered_at_start_(signal_state.answered) {
  for (const int signal : more_signals) require_fit_signal(signal);
  const std::scoped_lock lock(signal_state.mutex);
  signal_state.process = getpid();
  ++signal_state.users;
  if (current_action(SIGTERM).sa_handler != SIG_IGN) install_handler(SIGTERM);
  // Slurm does not tell a task which signal `--signal` names. These two are the usual ones, and
  // would kill a process that has no use for them.
  for (const int signal : {SIGUSR1, SIGUSR2}) {
    if (current_action(signal).sa_handler == SIG_DFL) install_handler(signal);
  }
  for (const int signal : more_signals) install_handler(signal);
}

PreemptionSignals::~PreemptionSignals() {
  const std::scoped_lock lock(signal_state.mutex);
  if (--signal_state.users > 0) return;
  for (int signal = 1; signal < NSIG; ++signal) {
    if (!signal_state.installed[signal]) continue;
    if (current_action(signal).sa_sigaction != on_preemption_signal) continue;
    sigaction(signal, &signal_state.previous[signal], nullptr);
    signal_state.installed[signal] = false;
  }
}

int PreemptionSignals::pending() const {
  return signal_state.received == answered_at_start_ ? 0 : signal_state.latest.load();
}

void PreemptionSignals::keep_handlers() {
  const std::scoped_lock lock(signal_state.mutex);
  ++signal_state.users;
}

void PreemptionSignals::mark_answered() { signal_state.answered = signal_state.received.load(); }

}  // namespace rankwise::detail
