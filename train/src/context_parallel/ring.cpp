// Implements Ring. Among n members, the blocks move to the next member n - 1 times, and each
// transfer overlaps with a callback. The partial sums of their gradients follow one callback
// behind, and one more transfer brings them back to their owner.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "rankwise/batch.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/train/context_parallel.hpp"
#include "step/gradient_sync.hpp"
#include "util/buffer_pool.hpp"
#include "util/queued_launches.hpp"

namespace rankwise::train {
namespace {

using Tensors = Ring::Tensors;

/// Tensors with a row for each token of one member. `allocations` reserves their memory if it comes
/// from the pool.
struct RingBuffers {
  Tensors tensors;
  std::vector<BufferPool::Allocation> allocations;
};

/// A send to the next member and a receive from the previous one, which are in flight together.
struct RingExchange {
  RingBuffers outgoing;
  RingBuffers incoming;
  std::vector<CommHandle> handles;
};

/// One forward or backward pass around the ring.
class RingPass {
 public:
  RingPass(const ProcessGroup& group, detail::HelperCall call, const Rows& tokens, BufferPool& pool,
           const Tensors& blocks)
      : group_(group), call_(std::move(call)), tokens_(tokens), pool_(pool), blocks_(blocks) {
    if (blocks.empty()) call_.refuse("it needs at least one block");
    require_local(blocks);
    detail::GradientSync::require_one_context(call_);
    for (const Tensor& block : blocks) detail::check_local_read(block, call_.name, call_.site);
    prepare_batches_if_queued(group_, device(), call_.site);
  }

  /// Refuses a tensor that is not on the blocks' device or lacks a row for each local token.
  void require_local(const Tensors& tensors) const {
    for (const Tensor& tensor : tensors) {
      if (tensor.shape().size() == 0) call_.refuse("a scalar has no row for each token");
      if (tensor.shape()[0] == tokens_of(group_.rank()) && tensor.device() == device()) continue;
      call_.refuse(fmt::format("{} is not on {} with a row for each of this member's {} tokens",
                               to_string(tensor), to_string(device()), tokens_of(group_.rank())));
    }
  }

  /// Calls `callback(owner, blocks)` for each member, while the next blocks are transferred.
  template <class Callback>
  void for_each_owner(const Callback& callback) {
    RingBuffers current{blocks_};
    for (int owner = group_.rank(); previous_of(owner) != group_.rank();
         owner = previous_of(owner)) {
      RingExchange exchange = start(std::move(current), allocate_for(previous_of(owner), blocks_));
      callback(owner, exchange.outgoing.tensors);
      current = finish(std::move(exchange));
    }
    callback(next(), current.tensors);
  }

  int previous_of(int member) const { return (member + group_.size() - 1) % group_.size(); }

  /// Allocates tensors like `templates`, but with a row for each token of member `owner`.
  RingBuffers allocate_for(int owner, const Tensors& templates) {
    RingBuffers buffers;
    for (const Tensor& like : templates) {
      const Shape shape = like.shape().row().stacked(tokens_of(owner));
      buffers.allocations.push_back(pool_.acquire(shape, like.dtype(), device(), call_.site));
      buffers.tensors.push_back(buffers.allocations.back().tensor.named(like.name()));
    }
    return buffers;
  }

  // Each tensor has a batch of its own, as NCCL launches at once only one transfer for each peer.
  RingExchange start(RingBuffers outgoing, RingBuffers incoming) const {
    std::vector<CommHandle> handles;
    for (std::size_t i = 0; i < outgoing.tensors.size(); ++i) {
      if (group_.size() == 1) {
        incoming.tensors[i].copy_from(outgoing.tensors[i], call_.site);
        continue;
      }
      Batch batch(group_);
      batch.send(outgoing.tensors[i], next(), call_.site);
      // Members need not give their tensors the same names.
      batch.recv(incoming.tensors[i].named(""), previous_of(group_.rank()), call_.site);
      handles.push_back(launch_if_queued(group_, batch.submit(), call_.site));
    }
    return {std::move(outgoing), std::move(incoming), std::move(handles)};
  }

  RingBuffers finish(RingExchange exchange) const {
    for (CommHandle& handle : exchange.handles) handle.wait(Stream::current(device()), call_.site);
    return std::move(exchange.incoming);
  }

  const detail::HelperCall& call() const { return call_; }

 private:
  int next() const { return (group_.rank() + 1) % group_.size(); }
  Device device() const { return blocks_[0].device(); }
  std::int64_t tokens_of(int member) const {
    return tokens_.empty() ? blocks_[0].shape()[0] : tokens_[member];
  }

  const ProcessGroup& group_;
  detail::HelperCall call_;
  const Rows& tokens_;
  BufferPool& pool_;
  const Tensors& blocks_;
};

}  // namespace

Ring::Ring(ProcessGroup group, Rows tokens)
    : group_(std::move(group)), tokens_(std::move(tokens)), pool_(std::make_shared<BufferPool>()) {
  if (tokens_.empty() || (std::ssize(tokens_) == group_.size() && std::ranges::min(tokens_) >= 0))
    return;
  throw UsageError(
      fmt::format("a ring of {} members needs as many counts of tokens, from 0 up, "
                  "and not {}",
                  group_.size(), detail::shorten(fmt::format("{}", tokens_), 200)));
}

void Ring::forward(const Tensors& blocks, const Forward& callback, CallSite site) {
  RingPass(group_, {"Ring::forward", group_, std::move(site)}, tokens_, *pool_, blocks)
      .for_each_owner(callback);
}

void Ring::backward(const Tensors& blocks, const Tensors& gradients, const Backward& callback,
                    CallSite site) {
  RingPass pass(group_, {"Ring::backward", group_, std::move(site)}, tokens_, *pool_, blocks);
  pass.require_local(gradients);
  for (const Tensor& gradient : gradients) {
    if (!detail::is_float(gradient.dtype()) || gradient.read_only())
      pass.call().refuse(fmt::format("the gradient {} is const, or no float", to_string(gradient)));
    detail::check_local_write(gradient, pass.call().name, pass.call().site);
  }

  // This exchange receives the gradients of the next owner's blocks, summed over the members that
  // have already seen those blocks.
  std::optional<RingExchange> sums;
  pass.for_each_owner([&](int owner, const Tensors& owners_blocks) {
    RingBuffers terms = pass.allocate_for(owner, gradients);
    for (const Tensor& term : terms.tensors) detail::clear(term, pass.call().site);
    callback(owner, owners_blocks, terms.tensors);
    for (const Tensor& term : terms.tensors)
      detail::check_local_write(term, pass.call().name, pass.call().site);
    if (sums) {
      const RingBuffers earlier = pass.finish(*std::exchange(sums, std::nullopt));
      for (std::size_t i = 0; i < gradients.size(); ++i)
        fold(std::array{earlier.tensors[i], terms.tensors[i]}, terms.tensors[i], ReduceOp::Sum,
             pass.call().site);
    }
    const int next_owner = pass.previous_of(owner);
    sums = pass.start(std::move(terms), next_owner == group_.rank()
                                            ? RingBuffers{gradients}
                                            : pass.allocate_for(next_owner, gradients));
  });
  pass.finish(std::move(sums).value());
}

std::size_t Ring::bytes() const { return pool_->bytes(); }

}  // namespace rankwise::train
