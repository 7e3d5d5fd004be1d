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
void poison(const Tensor& tensor, std::uint64_t flavor) {
  const auto payload = static_cast<std::uint16_t>(1 + flavor % 61);  // BFloat16 has 6 bits for it.
  switch (tensor.dtype()) {
    case DType::Bool:
      return fill(tensor, flavor % 2 == 0);
    case DType::Float16:
      return fill<std::uint16_t>(tensor, 0x7c00U | payload);
    case DType::BFloat16:
      return fill<std::uint16_t>(tensor, 0x7f80U | payload);
    case DType::Float32:
      return fill<std::uint32_t>(tensor, 0x7f80'0000U | payload);
    case DType::Float64:
      return fill<std::uint64_t>(tensor, 0x7ff0'0000'0000'0000U | payload);
    default:
      std::memset(tensor.data(), 0xa4 + payload, tensor.bytes());
  }
}

/// The view of `copy` that `part` is of `whole`.
Tensor same_part(const Tensor& part, const Tensor& whole, const Tensor& copy) {
  const std::int64_t first =
      (static_cast<std::byte*>(part.data()) - static_cast<std::byte*>(whole.data())) /
      static_cast<std::int64_t>(size_of(part.dtype()));
  return detail::flat(copy)
      .slice(first, first + part.numel())
      .reshape(part.shape())
      .named(part.name());
}

/// A call in place stays one: there, one tensor lies within the other.
std::vector<Operation> on_copies(std::vector<Operation> calls) {
  for (Operation& call : calls) {
    Tensor& larger = call.in.bytes() < call.out.bytes() ? call.out : call.in;
    Tensor& smaller = &larger == &call.in ? call.out : call.in;
    Tensor copy = larger.clone();
    smaller = detail::overlap(smaller, larger) ? same_part(smaller, larger, copy) : smaller.clone();
    larger = std::move(copy);
  }
  return calls;
}

/// An i-call, from its submission to its wait.
struct Flight {
  std::shared_ptr<Request> request;
  std::shared_ptr<Request> copy;
  std::vector<Access> accesses;
  // One of each for each access.
  std::vector<std::uint64_t> fingerprints;
  std::vector<detail::AccessIndex::Entry> entries;
};

class RaceGuard final : public CommunicationPrimitive {
 public:
  RaceGuard(std::unique_ptr<CommunicationPrimitive> rank, Originals& originals,
            std::uint64_t flavor)
      : rank_(std::move(rank)), originals_(originals), flavor_(flavor) {}

  void submit(std::shared_ptr<Request> request) override {
    if (!flights_.empty()) check_conflicts(*request);
    if (request->blocking() || failure()) return rank_->submit(std::move(request));

    Flight flight{.request = request,
                  .copy = std::make_shared<Request>(on_copies(request->operations()), false),
                  .accesses = detail::accesses_of(request->operations())};
    for (const Access& access : flight.accesses) {
      if (access.writes) poison(access.tensor, flavor_);
    }
    for (const Access& access : flight.accesses) {
      flight.fingerprints.push_back(detail::fingerprint(access.tensor));
      flight.entries.push_back(in_flight_.insert(access));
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
    for (const auto& entry : flight.entries) in_flight_.erase(entry);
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
      rank_->abort(std::make_exception_ptr(detail::overwrite_error(*access.call, access.writes)));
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
  std::uint64_t flavor_;
  std::map<const Request*, Flight> flights_;
  detail::AccessIndex in_flight_;
};

}  // namespace

std::unique_ptr<CommunicationPrimitive> with_race_guard(
    std::unique_ptr<CommunicationPrimitive> rank, Originals& originals, std::uint64_t flavor) {
  return std::make_unique<RaceGuard>(std::move(rank), originals, flavor);
}

}  // namespace rankwise::sim
