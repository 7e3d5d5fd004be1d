// Implements Halo. Each pass is one send and one receive of width - 1 rows, whatever the number of
// tokens. The last width - 1 rows of a member's padded tensor are the next member's halo. If a
// member has fewer tokens than that, those rows overlap its own halo, so in both passes it receives
// before it sends.

#include <fmt/format.h>

#include <array>

#include "rankwise/batch.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/train/context_parallel.hpp"
#include "step/gradient_sync.hpp"
#include "util/buffer_pool.hpp"
#include "util/queued_launches.hpp"

namespace rankwise::train {
namespace {

/// The rows of a padded tensor that a member exchanges, and the neighbours that it has.
struct HaloRegions {
  HaloRegions(const detail::HelperCall& call, const Tensor& padded, std::int64_t rows) {
    if (padded.shape().size() == 0 || padded.shape()[0] < rows)
      call.refuse(fmt::format("{} has no room for a halo of {} rows", to_string(padded), rows));
    if (padded.read_only()) call.refuse(fmt::format("{} wraps const memory", to_string(padded)));
    detail::GradientSync::require_one_context(call);
    prepare_batches_if_queued(call.group, padded.device(), call.site);
    const std::int64_t tokens = padded.shape()[0] - rows;
    halo = padded.slice(0, rows);
    tail = padded.slice(tokens, tokens + rows);
    overlapping = tokens < rows;
    if (call.group.rank() > 0) previous = call.group.rank() - 1;
    if (call.group.rank() + 1 < call.group.size()) next = call.group.rank() + 1;
  }

  Tensor halo;
  Tensor tail;       ///< The last rows, which are the next member's halo.
  bool overlapping;  ///< Whether `tail` overlaps `halo`.
  std::optional<int> previous;
  std::optional<int> next;
};

}  // namespace

Halo::Halo(ProcessGroup group, std::int64_t width)
    : group_(std::move(group)), pool_(std::make_shared<BufferPool>()) {
  if (width < 1) throw UsageError(fmt::format("a convolution's width is {}, below 1", width));
  rows_ = width - 1;
}

void Halo::forward(const Tensor& padded, CallSite site) const {
  iforward(padded, site).wait(Stream::current(padded.device()), site);
}

CommHandle Halo::iforward(const Tensor& padded, CallSite site) const {
  const HaloRegions regions({"Halo::forward", group_, site}, padded, rows_);
  Batch batch(group_);
  if (regions.previous) {
    batch.recv(regions.halo, *regions.previous, site);
  } else {
    detail::check_local_write(regions.halo, "Halo::forward", site);
    detail::clear(regions.halo, site);
  }
  if (regions.next) {
    if (regions.overlapping) batch.submit().wait(Stream::current(padded.device()), site);
    batch.send(regions.tail.named(""), *regions.next, site);  // Members' names may differ.
  }
  return launch_if_queued(group_, batch.submit(), site);
}

void Halo::backward(const Tensor& padded_gradient, CallSite site) {
  const detail::HelperCall call("Halo::backward", group_, std::move(site));
  const HaloRegions regions(call, padded_gradient, rows_);
  const Tensor& tail = regions.tail;
  if (!supports(ReduceOp::Sum, tail.dtype()))
    call.refuse(detail::why_unsupported(ReduceOp::Sum, tail.dtype()));
  if (regions.next) detail::check_local_write(tail, call.name, call.site);
  const Stream stream = Stream::current(tail.device());
  const BufferPool::Allocation received =
      pool_->acquire(tail.shape(), tail.dtype(), tail.device(), call.site);

  Batch batch(group_);
  const auto send = [&] {
    if (regions.previous) batch.send(regions.halo, *regions.previous, call.site);
  };
  if (!regions.overlapping) send();
  if (regions.next) {
    batch.recv(received.tensor, *regions.next, call.site).submit().wait(stream, call.site);
    fold(std::array{tail, received.tensor}, tail, ReduceOp::Sum, call.site);
  }
  if (regions.overlapping) send();
  batch.submit().wait(stream, call.site);
}

}  // namespace rankwise::train
