// Implements global_norm, with one allreduce for the largest element and one for the sum of
// squares. Both carry integers, so "check_finite" does not see them. An infinite norm is therefore
// returned, and does not end the world.

#include "rankwise/detail/helpers/norm.hpp"

#include <fmt/format.h>

#include <array>

#include "group/member.hpp"
#include "rankwise/detail/group/attachments.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/memory.hpp"
#include "rankwise/detail/stream_pool.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/scalars.hpp"

namespace rankwise {
namespace {

void check_norm_shards(const detail::HelperCall& call, std::span<const Tensor> shards) {
  for (const Tensor& shard : shards) {
    if (!detail::is_float(shard.dtype()))
      call.refuse(fmt::format("it takes floats, not {}", to_string(shard)));
    detail::check_local_read(shard, call.name, call.site);
  }
}

/// Makes every stream that the norm uses wait for the event of ProcessGroup::after(), and returns
/// the group without that event.
ProcessGroup after_event_for_norm(const ProcessGroup& group, const detail::NormCall& call) {
  const detail::Member& member = *detail::member_of(group);
  for (const std::span<const Tensor> tensors : {call.shards, call.watched}) {
    for (const Tensor& tensor : tensors) {
      if (tensor.device() != call.out.device()) member.apply_after_event(tensor.device());
    }
  }
  return detail::group_of(member.apply_after_event(call.out.device()));
}

Tensor norm_scratch(const ProcessGroup& group, const Device& device, const CallSite& site) {
  const auto pool = detail::attachments_of(group).get<detail::StreamPool>("norm scratch");
  const Tensor like = Tensor::zeros({detail::kNormScratchWords}, DType::UInt64, Device::meta());
  return detail::view_as(pool->take(like.bytes(), Stream::current(device), site), like);
}

}  // namespace

CommHandle detail::queue_norm(const ProcessGroup& group, const NormCall& call,
                              const CallSite& site) {
  const ProcessGroup members = after_event_for_norm(group, call);
  const auto allreduce = [&](const Tensor& words, ReduceOp op) {
    CommHandle handle;
    if (call.host_only) {
      host_only(members).allreduce(words, op, site);
    } else {
      handle = members.iallreduce(words, op, site);
      handle.wait(Stream::current(words.device()), site);
    }
    return handle;
  };
  const Tensor largest = call.scratch.slice(0, 1);
  const Tensor watched = call.scratch.slice(1, 2);
  const Tensor squares = call.scratch.slice(2, kNormScratchWords);

  clear(call.scratch, site);
  find_largest(call.shards, largest, site);
  find_largest(call.watched, watched, site);
  allreduce(call.scratch.slice(0, 2), ReduceOp::Max);
  add_squares(call.shards, largest, squares, site);
  CommHandle last = allreduce(squares, ReduceOp::Sum);
  take_root(squares, largest, watched, call.out, site);
  return last;
}

double global_norm(const ProcessGroup& group, std::span<const Tensor> shards, CallSite site) {
  const detail::HelperCall call("global_norm", group, std::move(site));
  check_norm_shards(call, shards);
  std::array<std::uint64_t, detail::kNormScratchWords> scratch{};
  double norm = 0;
  detail::queue_norm(group,
                     {.shards = shards,
                      .scratch = call.wrap(std::span(scratch)),
                      .out = call.wrap(std::span(&norm, 1)),
                      .host_only = true},
                     call.site);
  return norm;
}

void global_norm(const ProcessGroup& group, std::span<const Tensor> shards, const Tensor& out,
                 CallSite site) {
  const detail::HelperCall call("global_norm", group, std::move(site));
  check_norm_shards(call, shards);
  if (out.dtype() != DType::Float64 || out.numel() != 1 || out.read_only())
    call.refuse(fmt::format("out must be one writable float64, not {}", to_string(out)));
  detail::check_local_write(out, call.name, call.site);
  const Tensor norm = out.device() == Device::meta() ? Tensor::full({}, 0.0) : out;
  detail::queue_norm(
      group,
      {.shards = shards,
       .scratch = norm_scratch(group, norm.device(), call.site).named("global_norm into out"),
       .out = norm},
      call.site);
}

}  // namespace rankwise
