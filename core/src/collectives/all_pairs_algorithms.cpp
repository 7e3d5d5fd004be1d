// Implements the algorithms in which all members hear from each other in one round. algorithms.hpp
// describes each one and its cost.

#include <cstring>

#include "collectives/algorithms.hpp"
#include "rankwise/detail/fold.hpp"

namespace rankwise::detail {
namespace {

/// Calls `function` for each other member, starting with the next one.
template <class Function>
void for_each_other(const Rounds& r, Function function) {
  for (int member = r.rank() + 1; member < r.size(); ++member) function(member);
  for (int member = 0; member < r.rank(); ++member) function(member);
}

/// Returns a member's piece of `whole`, where each is as large as `like`.
std::span<std::byte> piece_of(const Tensor& whole, int member, const Tensor& like) {
  return {static_cast<std::byte*>(whole.data()) + member * like.bytes(), like.bytes()};
}

}  // namespace

[[gnu::flatten]] Task all_pairs_barrier(Rounds& r) {
  for_each_other(r, [&](int member) {
    r.send_empty(member);
    r.recv_empty(member);
  });
  co_await r.finish_round();
}

[[gnu::flatten]] Task all_pairs_broadcast(Rounds& r, int root) {
  for_each_other(r, [&](int member) {
    r.rank() == root ? r.send(r.call().in, member) : r.send_empty(member);
    member == root ? r.recv(r.call().in, member) : r.recv_empty(member);
  });
  co_await r.finish_round();
}

[[gnu::flatten]] Task all_pairs_reduce(Rounds& r, int root) {
  const Tensor& data = r.call().in;
  const bool folds = receives_result(r.rank(), root);
  const Buffers buffers = r.scratch(r.size(), data.bytes());
  std::pmr::vector<const void*> inputs(r.size(), data.data(), r.memory());
  for_each_other(r, [&](int member) {
    receives_result(member, root) ? r.send(data, member) : r.send_empty(member);
    folds ? r.recv_zero_copy(buffers.at(member, data.bytes()), data.dtype(), member, inputs[member])
          : r.recv_empty(member);
  });
  co_await r.finish_round();
  if (folds) fold_arrays(inputs, data.dtype(), data, r.call().op, r.size());
}

[[gnu::flatten]] Task all_pairs_gather(Rounds& r, int root) {
  const Tensor& own = r.call().in;
  for_each_other(r, [&](int member) {
    member == root ? r.send(own, member) : r.send_empty(member);
    r.rank() == root ? r.recv(piece_of(r.call().out, member, own), own.dtype(), member)
                     : r.recv_empty(member);
  });
  co_await r.finish_round();
  if (r.rank() == root && own.numel() > 0)
    std::memcpy(piece_of(r.call().out, root, own).data(), own.data(), own.bytes());
}

[[gnu::flatten]] Task all_pairs_scatter(Rounds& r, int root) {
  const Tensor& own = r.call().out;
  for_each_other(r, [&](int member) {
    r.rank() == root ? r.send(piece_of(r.call().in, member, own), own.dtype(), member)
                     : r.send_empty(member);
    member == root ? r.recv(own, member) : r.recv_empty(member);
  });
  co_await r.finish_round();
  if (r.rank() == root && own.numel() > 0)
    std::memcpy(own.data(), piece_of(r.call().in, root, own).data(), own.bytes());
}

}  // namespace rankwise::detail
