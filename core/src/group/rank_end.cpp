// Implements the ways in which a Rank or one of its handles ends: normally, by an exception, by
// exit(), and in a child process that inherited it from fork().

#include <fmt/format.h>
#include <pthread.h>

#include <cstdio>
#include <tuple>

#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/group/rank.hpp"

namespace rankwise::detail {

int Rank::fork_depth() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++process_fork_depth; });
  return process_fork_depth;
}

[[gnu::noinline]] void Rank::throw_unusable() const {
  if (!primitive_) throw UsageError("this group's world has ended");
  throw UsageError(fmt::format(
      "this process is a forked child of rank {}, and only the rank's own process can make calls",
      rank_));
}

void Rank::drop(Pending& pending, bool unwinding) {
  if (!pending.request || handed_over_.contains(pending.id)) return;
  if (unwinding) {
    abort_world(
        fmt::format("an exception was thrown before the wait for {}", describe(*pending.request)));
    pending.request->abandon();
  }
  wait(pending);
}

void Rank::fail(std::string_view reason) {
  if (forked()) return;
  const auto guard = RankLock::Guard::when_free(lock_);
  abort_world(reason);
  for (const auto& [id, pending] : unwaited_) pending->request->abandon();
}

void Rank::abort_world(std::string_view reason) {
  if (!running()) return;
  aborted_world_ = true;
  primitive_->abort(std::make_exception_ptr(
      PeerError(fmt::format("rank {} failed: {}", rank_, reason), {rank_})));
}

bool Rank::caused_failure() const {
  return aborted_world_ && failure_ && is_failure_of(rank_, failure_);
}

std::vector<std::exception_ptr> Rank::run_finishers() {
  std::vector<std::exception_ptr> errors;
  for (const auto& finish : std::exchange(helper_state_.finishers, {})) {
    for (const std::exception_ptr& error : finish()) errors.push_back(error);
  }
  return errors;
}

void Rank::close_backend() {
  const std::vector<std::exception_ptr> errors = run_finishers();
  if (!errors.empty() && running()) primitive_->abort(errors.front());
  const std::chrono::nanoseconds end = primitive_->now();
  closed_at_ = end;
  primitive_->close();
  failure_ = primitive_->failure();
  if (tracer_) std::exchange(tracer_, nullptr)->close(end, failure_);
  for (const std::exception_ptr& error : errors) {
    if (!failure_ || text_of(error) != text_of(failure_))
      std::fprintf(stderr, "rankwise: %s\n", text_of(error).c_str());
  }
}

std::exception_ptr Rank::close() {
  if (forked()) {
    // Their destructors would join threads that exist only in the parent, and write its trace.
    std::ignore = primitive_.release();
    std::ignore = tracer_.release();
    return nullptr;
  }
  const auto guard = RankLock::Guard::when_free(lock_, {.function = "the end of the rank"});
  if (!primitive_) return failure_;
  for (const auto* calls : {&unwaited_, &handed_over_}) {
    while (!calls->empty()) {
      const std::shared_ptr<Pending> oldest = calls->begin()->second;
      wait(*oldest);
    }
  }
  leave_windows();
  if (simulator_ != nullptr) simulator_->finish_gpu();
  trace_gpu_events();
  close_backend();
  primitive_.reset();
  registered_groups_.clear();
  helper_state_.attachments.clear();
  windows_.finish(failure_ != nullptr);
  process_identity_.reset();
  return failure_;
}

std::exception_ptr Rank::close_at_exit() {
  if (forked() || lock_.held()) return nullptr;
  const auto guard = RankLock::Guard::when_free(lock_);
  if (!running()) return nullptr;
  if (!unwaited_.empty()) {
    if (world_ranks_->size() == 1) return nullptr;
    // It is too late to wait, because exit() may have freed the call's memory with the statics.
    return std::make_exception_ptr(
        UsageError(fmt::format("rank {} called exit() before the wait for {}", rank_,
                               describe(*unwaited_.begin()->second->request)),
                   {rank_}));
  }
  close_backend();
  closed_primitive_ = std::move(primitive_);
  return failure_;
}

}  // namespace rankwise::detail
