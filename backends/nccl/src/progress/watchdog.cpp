// This file implements Watchdog. Its thread polls until the world fails or ends, and then shuts
// down the rank's GPU work. If that takes long after a failure, it prints a warning.

#include "progress/watchdog.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <future>

#include "launch/spin.hpp"
#include "library/await_at_exit.hpp"
#include "rankwise/detail/diagnosis/call_errors.hpp"

namespace rankwise::nccl {
namespace {

using namespace std::chrono_literals;

/// The checks start at most this long after a call. The watchdog keeps that pace until no call has
/// come for kIdleAfter, and then sleeps until it is notified.
constexpr Clock::duration kCheckInterval = 250us;
constexpr Clock::duration kIdleAfter = 100ms;
constexpr Clock::duration kWarnAfter = 10s;

/// Describes the call at which the CallChecker is stalled, if it is.
std::optional<std::string> stalled_call(const detail::FlightRecorder& recorder) {
  for (const detail::OpenCall& open : recorder.snapshot().report.calls) {
    if (open.awaited) return detail::describe(open.call);
  }
  return std::nullopt;
}

}  // namespace

void Watchdog::notify() {
  if (!idle_) return;
  const std::scoped_lock lock(mutex_);
  idle_ = false;
  wakeup_.notify_one();
}

void Watchdog::end() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(mutex_);
  ending_ = true;
  lock.unlock();
  wakeup_.notify_one();
  thread_.join();
}

bool Watchdog::sleep() {
  std::unique_lock lock(mutex_);
  if (Clock::now() - last_news_ < kIdleAfter)
    return !wakeup_.wait_for(lock, kCheckInterval, [&] { return ending_; });
  idle_ = true;
  if (!context_.checker.has_news())
    wakeup_.wait_for(lock, kPollInterval, [&] { return ending_ || !idle_; });
  if (!idle_.exchange(false)) last_news_ = Clock::now();
  return !ending_;
}

void Watchdog::watch() {
  for (Time last_look; sleep() && !context_.host.calls->failure();) {
    if (context_.checker.has_news()) {
      last_news_ = Clock::now();
      context_.host.coordinator_client->run_soon(
          [&checker = context_.checker] { checker.advance(); });
    }
    const Time now = detail::RunningClock::now();
    if (reported_ || now - last_look < kPollInterval) continue;
    last_look = now;
    report_errors(now);
    if (!failing_since_) report_stalls(now);
  }
  shut_down();
}

// A mismatch can make NCCL fail too, and names the fault better. So the checks may end first.
void Watchdog::report_errors(Time now) {
  if (const auto reason = context_.communicators.error())
    context_.tracker.fail(context_.rank, *reason);
  const std::exception_ptr error = context_.tracker.error();
  if (!error) return;
  failing_since_ = failing_since_.value_or(now);
  reported_ = context_.checker.idle() || now - *failing_since_ >= context_.intervals.survey;
  if (reported_) context_.host.coordinator_client->report_failure(error);
}

std::chrono::nanoseconds Watchdog::Stall::update(std::optional<std::uint64_t> latest, Time now) {
  if (!latest || latest != position) since = now;
  position = latest;
  return now - since;
}

void Watchdog::report_stalls(Time now) {
  tcp::CoordinatorClient& coordinator = *context_.host.coordinator_client;
  const CheckStatus& status = context_.status;
  coordinator.report_gpu_behind(context_.tracker.gpu_behind());

  const auto unchecked =
      checks_.update(status.lead() > 0 ? std::optional(status.passed()) : std::nullopt, now);
  if (std::min(unchecked, now - reported_waiting_) > context_.intervals.report) {
    reported_waiting_ = now;
    coordinator.report_waiting();
  }
  const std::optional<LaunchTracker::Unfinished> oldest = context_.tracker.oldest_checked();
  const auto running = launches_.update(oldest ? std::optional(oldest->number) : std::nullopt, now);

  std::optional<std::string> overdue;
  if (unchecked > status.limit()) overdue = stalled_call(*context_.host.recorder);
  if (oldest && running > oldest->limit) overdue = context_.tracker.describe_oldest();
  if (!overdue) return;
  reported_ = true;
  coordinator.report_overdue(*overdue);
}

// A kernel that is stopped lets its partners' kernels end with undefined data. So after a failure,
// every rank first tells its own GPU, and stops no kernel until all ranks have done so.
void Watchdog::shut_down() {
  const std::exception_ptr cause = context_.host.calls->failure();
  context_.stop = true;
  context_.status.end(cause != nullptr);
  const bool all_answer = !cause || context_.host.coordinator_client->acknowledge_failure();

  const bool in_use =
      cause && (context_.tracker.has_unfinished() || context_.launcher.has_graphs());
  std::optional<detail::DriverLock> driver_lock;
  if (!cause) driver_lock.emplace();
  std::vector<std::future<void>> aborts = context_.communicators.shut_down(in_use);
  const std::future<void> drained = std::async(std::launch::async, [this] {
    context_.launch_thread.join();
    context_.launcher.drain();
  });
  if (cause && drained.wait_for(kWarnAfter) == std::future_status::timeout) {
    std::fputs(fmt::format("rankwise: rank {} cannot end while its GPU is busy; look for a kernel "
                           "of the program's that never finishes. The world has failed:\n{}\n",
                           context_.rank, detail::text_of(cause))
                   .c_str(),
               stderr);
  }
  drained.wait();

  // NCCL frees a communicator only once its graphs are destroyed, and may wait for a frozen peer.
  if (all_answer && !context_.launcher.has_graphs()) {
    const Clock::time_point deadline = Clock::now() + context_.intervals.silence;
    for (const std::future<void>& abort : aborts) abort.wait_until(deadline);
  }
  await_at_exit(std::move(aborts));
}

}  // namespace rankwise::nccl
