#include "rankwise/detail/race_guard.hpp"

#include <cstring>
#include <list>
#include <string_view>

#include "rankwise/detail/access.hpp"
#include "rankwise/detail/diagnosis.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::sim {
namespace {

using detail::Access;

/// NaN in every float type. A bool has no spare value.
void poison(const Tensor& tensor) {
  const int integer = tensor.dtype() == DType::Bool ? 1 : 0xa5;
  std::memset(tensor.data(), detail::is_float(tensor.dtype()) ? 0xff : integer, tensor.bytes());
}

std::size_t fingerprint(const Tensor& tensor) {
  return std::hash<std::string_view>()({static_cast<const char*>(tensor.data()), tensor.bytes()});
}

std::vector<Operation> on_copies(std::vector<Operation> calls) {
  for (Operation& call : calls) {
    const bool in_place = detail::same_memory(call.in, call.out);
    call.in = call.in.clone();
    call.out =
        in_place ? call.in.reshape(call.out.shape()).named(call.out.name()) : call.out.clone();
  }
  return calls;
}

/// An i-call, from its submission to its wait.
struct Flight {
  std::shared_ptr<Request> request;
  std::shared_ptr<Request> copy;
  std::vector<Access> accesses;
  std::vector<std::size_t> fingerprints;  // One for each access.
};

class RaceGuard final : public CommunicationPrimitive {
 public:
  explicit RaceGuard(std::unique_ptr<CommunicationPrimitive> rank) : rank_(std::move(rank)) {}

  void submit(std::shared_ptr<Request> request) override {
    if (!flights_.empty()) check_conflicts(*request);
    if (request->blocking() || failure()) return rank_->submit(std::move(request));

    Flight flight{.request = request,
                  .copy = std::make_shared<Request>(on_copies(request->operations()), false),
                  .accesses = detail::accesses_of(request->operations())};
    for (const Access& access : flight.accesses) {
      if (access.writes) poison(access.tensor);
    }
    for (const Access& access : flight.accesses) {
      flight.fingerprints.push_back(fingerprint(access.tensor));
    }
    rank_->submit(flights_.emplace_back(std::move(flight)).copy);
  }

  void wait(const Request& request, std::chrono::nanoseconds deadline) override {
    const auto flight = find(request);
    if (flight == flights_.end()) return rank_->wait(request, deadline);
    rank_->wait(*flight->copy, deadline);
    land(*flight);
    flights_.erase(flight);
  }

  void poll(const Request& request, std::chrono::nanoseconds deadline) override {
    const auto flight = find(request);
    if (flight == flights_.end()) return;
    rank_->poll(*flight->copy, deadline);
    if (flight->copy->finished()) wait(request, deadline);
  }

  void abort(std::exception_ptr cause) override {
    if (!failure()) gave_up_ = true;
    rank_->abort(std::move(cause));
  }

  std::exception_ptr failure() const override { return rank_->failure(); }
  void close() override { rank_->close(); }
  std::chrono::nanoseconds now() const override { return rank_->now(); }
  void elapse(std::chrono::nanoseconds duration) override { rank_->elapse(duration); }

 private:
  std::list<Flight>::iterator find(const Request& request) {
    return std::ranges::find(flights_, &request, [](const Flight& f) { return f.request.get(); });
  }

  void check_conflicts(const Request& request) {
    for (const Access& next : detail::accesses_of(request.operations())) {
      for (const Flight& flight : flights_) {
        const auto earlier = std::ranges::find_if(
            flight.accesses, [&](const Access& access) { return detail::conflict(access, next); });
        if (earlier == flight.accesses.end()) continue;
        return rank_->abort(
            std::make_exception_ptr(detail::overlap_error(*earlier->call, *next.call)));
      }
    }
  }

  /// The outputs get the results; or, if the call failed, what they held before it.
  void land(const Flight& flight) {
    std::exception_ptr error = flight.copy->error();
    for (std::size_t i = 0; i < flight.accesses.size() && !failure(); ++i) {
      const Access& access = flight.accesses[i];
      if (fingerprint(access.tensor) == flight.fingerprints[i]) continue;
      rank_->abort(std::make_exception_ptr(detail::overwrite_error(*access.call)));
      error = failure();
    }
    // An exception may have unwound the buffers' owners already.
    const bool abandoned = failure() && (gave_up_ || std::uncaught_exceptions() > 0);
    const std::vector<Operation>& calls = flight.request->operations();
    for (std::size_t i = 0; i < calls.size(); ++i) {
      if (!abandoned && detail::writes(calls[i])) {
        calls[i].out.copy_from(flight.copy->operations()[i].out);
      }
      flight.request->complete(abandoned ? failure() : error);
    }
  }

  std::unique_ptr<CommunicationPrimitive> rank_;
  std::list<Flight> flights_;
  bool gave_up_ = false;  // The rank itself ended the world.
};

}  // namespace

std::unique_ptr<CommunicationPrimitive> with_race_guard(
    std::unique_ptr<CommunicationPrimitive> rank) {
  return std::make_unique<RaceGuard>(std::move(rank));
}

}  // namespace rankwise::sim
