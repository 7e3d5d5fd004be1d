// Implements the algorithms for small tensors: the dissemination barrier, binomial trees and
// recursive doubling. algorithms.hpp describes each one and its cost.

#include <algorithm>
#include <array>
#include <bit>

#include "collectives/algorithms.hpp"
#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {

namespace {

/// Of the 2 * step members that a round of recursive doubling joins, one folds for the root.
bool folds_for(int root, int member, int step) {
  return root == kEveryone || ((member ^ root) & (2 * step - 1)) == 0;
}

}  // namespace

void add_empty_messages(Rounds& r, int distance) {
  r.send_empty((r.rank() + distance) % r.size());
  r.recv_empty((r.rank() + r.size() - distance) % r.size());
}

Task dissemination_barrier(Rounds& r) {
  for (int distance = 1; distance < r.size(); distance *= 2) {
    co_await r.finish_round();
    add_empty_messages(r, distance);
  }
}

Task dissemination_broadcast(Rounds& r, int root) {
  r.set_algorithm("dissemination");
  const Tensor& data = r.call().in;
  const int n = r.size();
  const int relative_rank = (r.rank() - root + n) % n;
  for (int distance = 1; distance < n; distance *= 2) {
    const bool receives = distance <= relative_rank && relative_rank < 2 * distance;
    const bool sends = relative_rank < distance && relative_rank + distance < n;
    const int to = (r.rank() + distance) % n;
    const int from = (r.rank() + n - distance) % n;
    sends ? r.send(data, to) : r.send_empty(to);
    receives ? r.recv(data, from) : r.recv_empty(from);
    co_await r.finish_round();
  }
}

Task dissemination_allgather(Rounds& r, Tensor out) {
  r.set_algorithm("dissemination");
  const int n = r.size();
  // The i-th piece of the scratch memory is that of the member i places before this one.
  const Tensor gathered = r.scratch(1, out.bytes()).view(0, out.numel(), out.dtype());
  const std::int64_t each = r.call().in.numel();
  const auto pieces = [&](int first, int count) {
    return gathered.slice(first * each, (first + count) * each);
  };
  pieces(0, 1).copy_from(borrow(r.call().in));
  for (int distance = 1; distance < n; distance *= 2) {
    const int count = std::min(distance, n - distance);
    r.send(pieces(0, count), (r.rank() + distance) % n);
    r.recv(pieces(distance, count), (r.rank() + n - distance) % n);
    co_await r.finish_round();
  }
  const Partition places(out, n);
  for (int i = 0; i < n; ++i) places[(r.rank() + n - i) % n].copy_from(pieces(i, 1));
}

Task tree_broadcast(Rounds& r, int root) {
  r.set_algorithm("tree");
  const Tensor& data = r.call().in;
  const int n = r.size();
  const int relative_rank = (r.rank() - root + n) % n;
  const auto subtree = static_cast<int>(relative_rank == 0 ? std::bit_ceil<unsigned>(n)
                                                           : relative_rank & -relative_rank);
  if (relative_rank != 0) {
    r.recv(data, (relative_rank - subtree + root) % n);
    co_await r.finish_round();
  }
  for (int step = subtree / 2; step >= 1; step /= 2) {
    if (relative_rank + step < n) r.send(data, (relative_rank + step + root) % n);
  }
  co_await r.finish_round();
}

[[gnu::flatten]] Task doubling_reduce(Rounds& r, int root) {
  r.set_algorithm("doubling");
  // Each member must hear from the one before it in the first round. The first exchange does that
  // for the odd members, so only the even ones need an empty message.
  if (r.size() > 2) {
    r.rank() % 2 == 0 ? r.recv_empty((r.rank() + r.size() - 1) % r.size())
                      : r.send_empty((r.rank() + 1) % r.size());
  }
  const Tensor& data = r.call().in;
  const DType wide = accumulator_of(data.dtype());
  const std::size_t wide_bytes = data.numel() * size_of(wide);
  const Buffers buffers = r.scratch(2, wide_bytes);
  // This member's partial result so far.
  std::span<std::byte> own(static_cast<std::byte*>(data.data()), data.bytes());
  DType dtype = data.dtype();

  for (int step = 1; step < r.size(); step *= 2) {
    const int partner = r.rank() ^ step;
    const std::size_t half = r.rank() < partner ? 0 : 1;
    const bool folds = folds_for(root, r.rank(), step);
    std::array<const void*, 2> pair{own.data(), own.data()};
    folds_for(root, partner, step) ? r.send(own, dtype, partner) : r.send_empty(partner);
    folds ? r.recv_zero_copy(buffers.at(1, own.size()), dtype, partner, pair[1 - half])
          : r.recv_empty(partner);
    co_await r.finish_round();
    if (!folds) continue;
    if (2 * step == r.size()) {
      fold_arrays(pair, dtype, data, r.call().op, r.size());
    } else {
      fold_arrays(pair, dtype, buffers.view(0, data.numel(), wide), r.call().op, 1);
      own = buffers.at(0, wide_bytes);
      dtype = wide;
    }
  }
}

Task tree_reduce(Rounds& r, int root) {
  r.set_algorithm("tree");
  const Tensor& data = r.call().in;
  const ReduceOp op = r.call().op;
  const DType wide = accumulator_of(data.dtype());
  const Buffers buffers = r.scratch(2, data.numel() * size_of(wide));
  const Tensor partial = buffers.view(0, data.numel(), wide);
  const bool widens = wide != data.dtype();
  if (widens) fold_unchecked({&data, 1}, partial, op, 1);
  // This member's partial result so far.
  const Tensor* own = widens ? &partial : &data;

  int step = 1;
  for (; step < r.size() && (r.rank() & step) == 0; step *= 2) {
    if (r.rank() + step >= r.size()) continue;
    std::array<const void*, 2> pair{own->data()};
    r.recv_zero_copy(buffers.at(1, partial.bytes()), wide, r.rank() + step, pair[1]);
    co_await r.finish_round();
    fold_arrays(pair, wide, partial, op, 1);
    own = &partial;
  }
  if (r.rank() != 0) {
    r.send(*own, r.rank() - step);
    if (r.rank() == root) {
      co_await r.finish_round();  // The send may read the memory that the receive writes.
      r.recv(data, 0);
    }
  } else {
    const Tensor result = root == 0 ? borrow(data) : buffers.view(1, data.numel(), data.dtype());
    fold_unchecked({own, 1}, result, op, r.size());
    if (root != 0) r.send(result, root);
  }
  co_await r.finish_round();
}

}  // namespace rankwise::detail
