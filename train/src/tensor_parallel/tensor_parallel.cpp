// Implements TensorParallel. For activations of A bytes, a pair of split layers sends about 2A
// bytes in the forward pass and as many in the backward pass. It does so by one allreduce, or with
// split rows by an allgather and a reduce-scatter.

#include "rankwise/train/tensor_parallel.hpp"

#include <fmt/format.h>

#include "parameters/parts.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "tensor_parallel/strided_copy.hpp"
#include "util/buffer_pool.hpp"
#include "util/queued_launches.hpp"

namespace rankwise::train {
namespace {

Part block_of(const Shape& whole, std::size_t dimension, std::int64_t granule, int member,
              int members) {
  numel_of(whole);
  if (dimension >= whole.size() || granule < 1 || whole[dimension] % granule != 0) {
    throw UsageError(fmt::format("cannot split {} along dimension {} in granules of {}",
                                 to_string(whole), dimension, granule));
  }
  const auto start = [&](int m) {
    return granule * share_start(whole[dimension] / granule, m, members);
  };
  std::vector<std::int64_t> corner(whole.size());
  std::vector block(whole.begin(), whole.end());
  corner[dimension] = start(member);
  block[dimension] = start(member + 1) - start(member);
  return {whole, corner, block};
}

/// Returns why `tensor` cannot be the block `part` of `whole`, or an empty string if it can.
std::string why_not_block(const Tensor& tensor, const Part& part, const Tensor& whole) {
  if (tensor.shape() == part.block && tensor.dtype() == whole.dtype() &&
      tensor.device() == whole.device()) {
    return "";
  }
  return fmt::format("this member's block of {} is {}, of that dtype and device, and not {}",
                     to_string(whole), to_string(part.block), to_string(tensor));
}

void copy_block(const Tensor& whole, const Part& part, std::size_t dimension, const Tensor& block,
                bool into_whole, const CallSite& site) {
  std::int64_t inner = 1;
  for (std::size_t d = dimension + 1; d < part.whole.size(); ++d) inner *= part.whole[d];
  const std::int64_t width = part.block[dimension] * inner;
  const Columns in_whole{whole, part.whole[dimension] * inner, part.corner[dimension] * inner};
  const Columns in_block{block, width};
  into_whole ? copy_columns(in_block, in_whole, width, site)
             : copy_columns(in_whole, in_block, width, site);
}

/// Checks that `share` is this member's rows of `whole`, and returns each member's number of rows.
/// Returns nothing if all have the same number, because the collectives for even shares are faster.
std::optional<Rows> uneven_rows(const detail::HelperCall& call, const Tensor& share,
                                const Tensor& whole) {
  const int size = call.group.size();
  if (whole.shape().size() == 0) call.refuse("a scalar has no rows to split");
  const std::string reason =
      why_not_block(share, block_of(whole.shape(), 0, 1, call.group.rank(), size), whole);
  if (!reason.empty()) call.refuse(reason);
  const std::int64_t total = whole.shape()[0];
  if (total % size == 0) return std::nullopt;
  Rows rows(size);
  for (int m = 0; m < size; ++m)
    rows[m] = share_start(total, m + 1, size) - share_start(total, m, size);
  return rows;
}

void copy_whole(const detail::HelperCall& call, const Tensor& in, const Tensor& out) {
  if (in.shape() != out.shape() || in.dtype() != out.dtype() || in.device() != out.device()) {
    call.refuse(fmt::format("in is {} and out is {}, but they need one shape, dtype and device",
                            to_string(in), to_string(out)));
  }
  detail::check_local_read(in, call.name, call.site);
  if (detail::same_memory(in, out)) return;
  detail::check_local_write(out, call.name, call.site);
  out.copy_from(in, call.site);
}

/// Starts to fill `out` with all rows of a tensor. `in` is this member's rows with `split_rows`,
/// and otherwise all rows.
CommHandle start_gather(const ProcessGroup& group, bool split_rows, const detail::HelperCall& call,
                        const Tensor& in, const Tensor& out) {
  if (!split_rows) {
    copy_whole(call, in, out);
    return {};
  }
  const std::optional<Rows> rows = uneven_rows(call, in, out);
  return rows ? group.iallgather(in, out, *rows, call.site) : group.iallgather(in, out, call.site);
}

/// Starts to sum `in` over the members. `out` is this member's rows of the sum with `split_rows`,
/// and otherwise all rows.
CommHandle start_reduction(const ProcessGroup& group, bool split_rows,
                           const detail::HelperCall& call, const Tensor& in, const Tensor& out) {
  if (!split_rows) {
    copy_whole(call, in, out);
    return group.iallreduce(out, ReduceOp::Sum, call.site);
  }
  const std::optional<Rows> rows = uneven_rows(call, out, in);
  return rows ? group.ireduce_scatter(in, out, *rows, ReduceOp::Sum, call.site)
              : group.ireduce_scatter(in, out, ReduceOp::Sum, call.site);
}

}  // namespace

TensorParallel::TensorParallel(ProcessGroup group, TensorParallelOptions options)
    : group_(std::move(group)), options_(options), pool_(std::make_shared<BufferPool>()) {}

Part TensorParallel::part(const Shape& whole, std::size_t dimension, std::int64_t granule) const {
  return block_of(whole, dimension, granule, group_.rank(), group_.size());
}

void TensorParallel::split(const Tensor& whole, std::size_t dimension, const Tensor& out,
                           std::int64_t granule, CallSite site) const {
  const Part own = part(whole.shape(), dimension, granule);
  if (const std::string reason = why_not_block(out, own, whole); !reason.empty())
    throw UsageError("split: " + reason);
  if (out.read_only() || detail::overlap(out, whole))
    throw UsageError("split: out wraps const memory, or overlaps the whole");
  detail::check_local_read(whole, "split", site);
  detail::check_local_write(out, "split", site);
  copy_block(whole, own, dimension, out, false, site);
}

void TensorParallel::gather(const Tensor& block, std::size_t dimension, const Tensor& whole,
                            std::int64_t granule, CallSite site) {
  const detail::HelperCall call("gather", group_, std::move(site));
  const std::string reason = why_not_block(block, part(whole.shape(), dimension, granule), whole);
  if (!reason.empty()) call.refuse(reason);
  if (whole.read_only()) call.refuse("the whole wraps const memory");
  detail::check_local_write(whole, call.name, call.site);

  std::vector<Part> parts;
  Rows counts;
  for (int member = 0; member < group_.size(); ++member) {
    parts.push_back(block_of(whole.shape(), dimension, granule, member, group_.size()));
    counts.push_back(numel_of(parts.back().block));
  }
  const BufferPool::Allocation blocks =
      pool_->acquire({whole.numel()}, whole.dtype(), whole.device(), call.site);
  // Blocks of other shapes might have the same element counts. The name holds the shape and the
  // dimension, so that the collective compares them too.
  const std::string name =
      fmt::format("{} along dimension {}", to_string(whole.shape()), dimension);
  group_.iallgather(detail::flat(block).named(name), blocks.tensor, counts, call.site)
      .wait(Stream::current(whole.device()), call.site);
  std::int64_t at = 0;
  for (std::size_t m = 0; m < parts.size(); at += counts[m++])
    copy_block(whole, parts[m], dimension, blocks.tensor.slice(at, at + counts[m]), true,
               call.site);
}

void TensorParallel::column_forward(const Tensor& in, const Tensor& out, CallSite site) const {
  icolumn_forward(in, out, site).wait(Stream::current(out.device()), site);
}

CommHandle TensorParallel::icolumn_forward(const Tensor& in, const Tensor& out,
                                           CallSite site) const {
  return launch_if_queued(
      group_, start_gather(group_, options_.split_rows, {"column_forward", group_, site}, in, out),
      site);
}

void TensorParallel::column_backward(const Tensor& in, const Tensor& out, CallSite site) const {
  icolumn_backward(in, out, site).wait(Stream::current(out.device()), site);
}

CommHandle TensorParallel::icolumn_backward(const Tensor& in, const Tensor& out,
                                            CallSite site) const {
  return launch_if_queued(
      group_,
      start_reduction(group_, options_.split_rows, {"column_backward", group_, site}, in, out),
      site);
}

void TensorParallel::row_forward(const Tensor& in, const Tensor& out, CallSite site) const {
  start_reduction(group_, options_.split_rows, {"row_forward", group_, site}, in, out)
      .wait(Stream::current(out.device()), site);
}

void TensorParallel::row_backward(const Tensor& in, const Tensor& out, CallSite site) const {
  start_gather(group_, options_.split_rows, {"row_backward", group_, site}, in, out)
      .wait(Stream::current(out.device()), site);
}

}  // namespace rankwise::train
