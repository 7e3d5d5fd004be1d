#include "race_guard.hpp"

#include <algorithm>
#include <cstring>

#include "rankwise/detail/access.hpp"
#include "rankwise/detail/diagnosis.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::sim {
namespace {

using detail::Access;

template <class Bits>
void fill(const Tensor& tensor, Bits bits) {
  auto* bytes = static_cast<std::byte*>(tensor.data());
  for (std::int64_t i = 0; i < tensor.numel(); ++i)
    std::memcpy(bytes + i * sizeof(bits), &bits, sizeof(bits));
}

/// Floats get a signalling NaN. Arithmetic makes it quiet, so `x *= 2` shows as a write too.
void poison(const Tensor& tensor, bool bool_poison) {
  switch (tensor.dtype()) {
    case DType::Bool:
      return fill(tensor, bool_poison);
    case DType::Float16:
      return fill<std::uint16_t>(tensor, 0x7da5);
    case DType::BFloat16:
      return fill<std::uint16_t>(tensor, 0x7fa5);
    case DType::Float32:
      return fill<std::uint32_t>(tensor, 0x7fa5'a5a5);
    case DType::Float64:
      return fill<std::uint64_t>(tensor, 0x7ff5'a5a5'a5a5'a5a5);
    default:
      std::memset(tensor.data(), 0xa5, tensor.bytes());
  }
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
  std::vector<std::uint64_t> fingerprints;  // One for each access.
};

class RaceGuard final : public CommunicationPrimitive {
 public:
  RaceGuard(std::unique_ptr<CommunicationPrimitive> rank, Originals& originals, bool bool_poison)
      : rank_(std::move(rank)), originals_(originals), bool_poison_(bool_poison) {}

  void submit(std::shared_ptr<Request> request) override {
    if (!flights_.empty()) check_conflicts(*request);
    if (request->blocking() || failure()) return rank_->submit(std::move(request));

    Flight flight{.request = request,
                  .copy = std::make_shared<Request>(on_copies(request->operations()), false),
                  .accesses = detail::accesses_of(request->operations())};
    for (const Access& access : flight.accesses) {
      if (access.writes) poison(access.tensor, bool_poison_);
    }
    for (const Access& access : flight.accesses) {
      flight.fingerprints.push_back(detail::fingerprint(access.tensor));
      in_flight_.insert(access);
    }
    originals_.emplace(flight.copy.get(), request.get());
    rank_->submit(flights_.emplace(request.get(), std::move(flight)).first->second.copy);
  }

  void wait(const Request& request, std::chrono::nanoseconds deadline) override {
    const auto found = flights_.find(&request);
    if (found == flights_.end()) return rank_->wait(request, deadline);
    const Flight& flight = found->second;
    rank_->wait(*flight.copy, deadline);
    land(flight);
    for (const Access& access : flight.accesses) in_flight_.erase(access);
    originals_.erase(flight.copy.get());
    flights_.erase(found);
  }

  void poll(const Request& request, std::chrono::nanoseconds deadline) override {
    const auto found = flights_.find(&request);
    if (found == flights_.end()) return;
    rank_->poll(*found->second.copy, deadline);
    if (found->second.copy->finished()) wait(request, deadline);
  }

  void abort(std::exception_ptr cause) override { rank_->abort(std::move(cause)); }
  std::exception_ptr failure() const override { return rank_->failure(); }
  void close() override { rank_->close(); }
  std::chrono::nanoseconds now() const override { return rank_->now(); }
  void elapse(std::chrono::nanoseconds duration) override { rank_->elapse(duration); }

 private:
  void check_conflicts(const Request& request) {
    for (const Access& next : detail::accesses_of(request.operations())) {
      if (const Operation* earlier = in_flight_.conflict(next)) {
        return rank_->abort(std::make_exception_ptr(detail::overlap_error(*earlier, *next.call)));
      }
    }
  }

  /// The outputs get the results; or, if the call failed, what they held before it.
  void land(const Flight& flight) {
    std::exception_ptr error = flight.copy->error();
    for (std::size_t i = 0; i < flight.accesses.size() && !failure(); ++i) {
      const Access& access = flight.accesses[i];
      if (detail::fingerprint(access.tensor) == flight.fingerprints[i]) continue;
      rank_->abort(std::make_exception_ptr(detail::overwrite_error(*access.call)));
      error = failure();
    }
    const bool abandoned = flight.request->abandoned();
    const std::vector<Operation>& calls = flight.request->operations();
    for (std::size_t i = 0; i < calls.size(); ++i) {
      if (!abandoned && detail::writes(calls[i])) {
        calls[i].out.copy_from(flight.copy->operations()[i].out);
      }
      flight.request->complete(abandoned ? failure() : error);
    }
  }

  std::unique_ptr<CommunicationPrimitive> rank_;
  Originals& originals_;
  bool bool_poison_;
  std::map<const Request*, Flight> flights_;
  detail::AccessIndex in_flight_;
};

}  // namespace

std::unique_ptr<CommunicationPrimitive> with_race_guard(
    std::unique_ptr<CommunicationPrimitive> rank, Originals& originals, bool bool_poison) {
  return std::make_unique<RaceGuard>(std::move(rank), originals, bool_poison);
}

}  // namespace rankwise::sim
