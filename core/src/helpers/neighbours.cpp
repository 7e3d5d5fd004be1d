// Implements shift and exchange. Each is a batch of at most one send and one receive, so the order
// of the two cannot cause a deadlock.

#include "rankwise/neighbours.hpp"

#include <fmt/format.h>

#include "group/calls.hpp"
#include "group/member.hpp"
#include "rankwise/batch.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise {
namespace {

/// One member's send and receive in a shift or an exchange.
struct NeighbourTransfers {
  std::string_view name;
  const ProcessGroup& group;
  CallSite site;
  std::optional<int> to;
  // Without a sender, the output is filled with zeros.
  std::optional<int> from;

  [[noreturn]] void refuse(std::string_view reason) const {
    calls::refuse(name, detail::member_of(group)->at(site), reason);
  }

  void require_fit(const Tensor& in, const Tensor& out) const {
    if (in.shape() != out.shape() || in.dtype() != out.dtype() || in.device() != out.device()) {
      refuse(fmt::format("in is {} and out is {}, but they need one shape, dtype and device",
                         to_string(in), to_string(out)));
    }
    if (out.read_only())
      refuse(fmt::format("it writes into {}, which wraps const memory", to_string(out)));
    detail::Rank::of(group).require_running();
  }

  CommHandle start(const Tensor& in, const Tensor& out) const {
    require_fit(in, out);
    // The copies and the zeros below are no calls, so the simulator would not see them otherwise.
    if (to) detail::check_local_read(in, name, site);
    detail::check_local_write(out, name, site);
    const std::shared_ptr<detail::Member> member =
        detail::member_of(group)->apply_after_event(in.device(), site);
    if (from == group.rank()) {
      out.copy_from(in, site);
      return {};
    }
    Batch batch(detail::group_of(member));
    // The send has no name, because `in` and the peer's `out` may well have different ones.
    if (to) batch.send((detail::overlap(in, out) ? in.clone(site) : in).named(""), *to, site);
    if (from) {
      batch.recv(out, *from, site);
    } else {
      detail::clear(out, site);
    }
    return batch.submit();
  }
};

}  // namespace

CommHandle ishift(const ProcessGroup& group, const Tensor& in, const Tensor& out, int by, Ends ends,
                  CallSite site) {
  const auto member_at = [&](std::int64_t distance) -> std::optional<int> {
    const std::int64_t size = group.size();
    const std::int64_t position = group.rank() + distance;
    if (ends == Ends::Open && (position < 0 || position >= size)) return std::nullopt;
    return static_cast<int>((position % size + size) % size);
  };
  return NeighbourTransfers{"shift", group, std::move(site), member_at(by),
                            member_at(-std::int64_t{by})}
      .start(in, out);
}

void shift(const ProcessGroup& group, const Tensor& in, const Tensor& out, int by, Ends ends,
           CallSite site) {
  ishift(group, in, out, by, ends, site).wait(site);
}

Tensor shift(const ProcessGroup& group, const Tensor& in, int by, Ends ends, CallSite site) {
  Tensor out = detail::zeros_like(in, site).named(in.name());
  shift(group, in, out, by, ends, std::move(site));
  return out;
}

CommHandle iexchange(const ProcessGroup& group, const Tensor& in, const Tensor& out,
                     std::optional<int> partner, CallSite site) {
  if (!partner) return {};
  const NeighbourTransfers transfers{"exchange", group, std::move(site), partner, partner};
  if (*partner < 0 || *partner >= group.size()) {
    transfers.refuse(calls::no_member(*detail::member_of(group)->group(), "partner", *partner) +
                     "; to sit out, pass std::nullopt");
  }
  return transfers.start(in, out);
}

void exchange(const ProcessGroup& group, const Tensor& in, const Tensor& out,
              std::optional<int> partner, CallSite site) {
  iexchange(group, in, out, partner, site).wait(site);
}

Tensor exchange(const ProcessGroup& group, const Tensor& in, int partner, CallSite site) {
  Tensor out = detail::zeros_like(in, site).named(in.name());
  exchange(group, in, out, partner, std::move(site));
  return out;
}

std::optional<Tensor> exchange(const ProcessGroup& group, const Tensor& in,
                               std::optional<int> partner, CallSite site) {
  if (!partner) return std::nullopt;
  return exchange(group, in, *partner, std::move(site));
}

}  // namespace rankwise
