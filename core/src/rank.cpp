#include "rankwise/detail/rank.hpp"

#include <fmt/core.h>

#include "member.hpp"
#include "rankwise/detail/diagnosis.hpp"

namespace rankwise::detail {

Rank::Rank(std::unique_ptr<CommunicationPrimitive> primitive, const Config& config, int rank,
           std::shared_ptr<const std::vector<int>> everyone)
    : primitive_(std::move(primitive)),
      rank_(rank),
      everyone_(std::move(everyone)),
      timeout_(config.timeout),
      simulated_(config.backend == "sim") {}

ProcessGroup Rank::make_world() {
  return ProcessGroup(std::make_shared<Member>(
      shared_from_this(), Group{.id = 0, .name = "world", .members = everyone_, .rank = rank_}));
}

CommunicationPrimitive& Rank::primitive() const {
  if (!primitive_) throw UsageError("this group's world has ended");
  return *primitive_;
}

void Rank::require_usable(Device device) const {
  primitive();
  if (device.kind == Device::Kind::Cuda) {
    throw UsageError(fmt::format("this build of Rankwise cannot send or receive tensors on {}",
                                 to_string(device)));
  }
  if (device == Device::meta() && !simulated_) {
    throw UsageError("meta tensors have no data, so only the simulator takes them");
  }
}

Pending Rank::submit(std::vector<Operation> operations, bool blocking) {
  if (failure_) return {.error = failure_};
  auto request = std::make_shared<Request>(std::move(operations), blocking);
  primitive().submit(request);
  return {.request = std::move(request)};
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

std::chrono::nanoseconds Rank::deadline_of(Pending& pending) const {
  if (!pending.deadline) pending.deadline = primitive_->now() + timeout_;
  return *pending.deadline;
}

void Rank::wait(Pending& pending) {
  if (!pending.request) return;
  primitive_->wait(*pending.request, deadline_of(pending));
  if (const std::exception_ptr error = pending.request->error()) {
    if (!failure_) failure_ = primitive_->abort(error);
    pending.error = failure_;
  }
  pending.request.reset();
  unwaited_.erase(pending.id);
}

void Rank::poll(Pending& pending) {
  if (!pending.request) return;
  const std::chrono::nanoseconds deadline = deadline_of(pending);
  primitive_->poll(*pending.request);
  if (pending.request->finished() || primitive_->now() >= deadline) wait(pending);
}

void Rank::abandon(Pending& pending) {
  if (!pending.request) return;
  fail(fmt::format("an exception was thrown before the wait for {}",
                   describe(signature_of(pending.request->operations().front()))));
  wait(pending);
}

void Rank::fail(std::string_view reason) {
  if (failure_ || !primitive_) return;
  failure_ = primitive_->abort(std::make_exception_ptr(
      PeerError(fmt::format("rank {} failed: {}", rank_, reason), {rank_})));
}

std::exception_ptr Rank::close() {
  if (!primitive_) return failure_;
  while (!unwaited_.empty()) {
    const std::shared_ptr<Pending> oldest = unwaited_.begin()->second;
    wait(*oldest);
  }
  try {
    primitive_->close();
  } catch (...) {
    if (!failure_) failure_ = std::current_exception();
  }
  primitive_.reset();
  return failure_;
}

}  // namespace rankwise::detail
