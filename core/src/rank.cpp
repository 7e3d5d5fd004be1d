#include "rankwise/detail/rank.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "finite.hpp"
#include "member.hpp"
#include "rankwise/detail/access.hpp"
#include "rankwise/detail/diagnosis.hpp"
#include "rankwise/detail/posted.hpp"

namespace rankwise::detail {

Rank::Rank(std::unique_ptr<CommunicationPrimitive> primitive, const Config& config, int rank,
           std::shared_ptr<const std::vector<int>> everyone)
    : primitive_(std::move(primitive)),
      rank_(rank),
      everyone_(std::move(everyone)),
      timeout_(config.timeout),
      check_finite_(config.check_finite),
      simulated_(config.backend == "sim") {}

ProcessGroup Rank::make_world() {
  return ProcessGroup(std::make_shared<Member>(
      shared_from_this(), Group{.id = 0, .name = "world", .members = everyone_, .rank = rank_}));
}

CommunicationPrimitive& Rank::primitive() const {
  if (!primitive_) throw UsageError("this group's world has ended");
  return *primitive_;
}

Pending Rank::submit(std::vector<Operation> operations, bool blocking) {
  if (std::exception_ptr cause = primitive().failure()) return {.error = std::move(cause)};
  if (const auto error = check_finite_ ? find_non_finite(operations) : std::nullopt;
      error && !(simulated_ && conflicts_in_flight(operations))) {
    primitive_->abort(std::make_exception_ptr(*error));
    return {.error = primitive_->failure()};
  }
  auto request = std::make_shared<Request>(std::move(operations), blocking);
  primitive_->submit(request);
  return {.request = std::move(request)};
}

// Then a NaN is the simulator's poison, and its RaceError says more.
bool Rank::conflicts_in_flight(const std::vector<Operation>& operations) const {
  AccessIndex in_flight;
  for (const auto& [id, pending] : unwaited_) {
    for (const Access& access : accesses_of(pending->request->operations()))
      in_flight.insert(access);
  }
  return std::ranges::any_of(accesses_of(operations), [&](const Access& access) {
    return in_flight.conflict(access) != nullptr;
  });
}

void Rank::call(std::vector<Operation> operations) {
  Pending pending = submit(std::move(operations), /*blocking=*/true);
  wait(pending);
  if (pending.error) std::rethrow_exception(pending.error);
}

CommHandle Rank::start(std::vector<Operation> operations) {
  auto pending = std::make_shared<Pending>(submit(std::move(operations), /*blocking=*/false));
  pending->id = ++handles_;
  if (pending->request) unwaited_.emplace(pending->id, pending);
  return {shared_from_this(), std::move(pending)};
}

void Rank::wait(Pending& pending) {
  if (pending.request) wait_until(pending, primitive_->now() + timeout_);
}

void Rank::wait_until(Pending& pending, std::chrono::nanoseconds deadline) {
  primitive_->wait(*pending.request, deadline);
  if (const std::exception_ptr error = pending.request->error()) {
    primitive_->abort(error);
    pending.error = primitive_->failure();
  }
  if (involves_others(*pending.request)) ++finished_calls_;
  pending.request.reset();
  unwaited_.erase(pending.id);
}

// A receive for a stop signal may be tested for days, as long as the rank's other calls finish.
void Rank::poll(Pending& pending) {
  if (!pending.request) return;
  if (!pending.deadline || pending.finished_calls != finished_calls_) {
    pending.deadline = primitive_->now() + timeout_;
    pending.finished_calls = finished_calls_;
  }
  const std::chrono::nanoseconds deadline = *pending.deadline;
  primitive_->poll(*pending.request, deadline);
  if (pending.request->finished() || primitive_->now() >= deadline) wait_until(pending, deadline);
}

void Rank::abandon(Pending& pending) {
  if (!pending.request) return;
  give_up(
      fmt::format("an exception was thrown before the wait for {}", describe(*pending.request)));
  pending.request->abandon();
  wait(pending);
}

void Rank::fail(std::string_view reason) {
  give_up(reason);
  for (const auto& [id, pending] : unwaited_) pending->request->abandon();
}

void Rank::give_up(std::string_view reason) {
  if (!primitive_ || primitive_->failure()) return;
  gave_up_ = true;
  primitive_->abort(std::make_exception_ptr(
      PeerError(fmt::format("rank {} failed: {}", rank_, reason), {rank_})));
}

bool Rank::caused_failure() const { return gave_up_ && failure_ && is_failure_of(rank_, failure_); }

std::exception_ptr Rank::close() {
  if (!primitive_) return failure_;
  while (!unwaited_.empty()) {
    const std::shared_ptr<Pending> oldest = unwaited_.begin()->second;
    wait(*oldest);
  }
  primitive_->close();
  failure_ = primitive_->failure();
  primitive_.reset();
  return failure_;
}

}  // namespace rankwise::detail
