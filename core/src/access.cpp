#include "rankwise/detail/access.hpp"

#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {

bool writes(const Operation& call) {
  const bool is_root = call.peer == call.group->rank;
  if (call.kind == CallKind::Reduce) return is_root;
  if (call.kind == CallKind::Broadcast) return !is_root;
  return call.kind != CallKind::Send;
}

std::vector<Access> accesses_of(std::span<const Operation> calls) {
  std::vector<Access> accesses;
  const auto add = [&](const Tensor& tensor, const Operation& call, bool written) {
    if (tensor.numel() > 0 && tensor.data() != nullptr)
      accesses.push_back({tensor, &call, written});
  };
  for (const Operation& call : calls) {
    if (call.kind == CallKind::AllGather && overlap(call.in, call.out)) {
      // In place, this member's own slot is only read.
      const Tensor out = flat(call.out);
      const std::int64_t own =
          (static_cast<std::byte*>(call.in.data()) - static_cast<std::byte*>(out.data())) /
          static_cast<std::int64_t>(size_of(out.dtype()));
      add(out.slice(0, own), call, true);
      add(call.in, call, false);
      add(out.slice(own + call.in.numel(), out.numel()), call, true);
      continue;
    }
    if (!writes(call) || !same_memory(call.in, call.out)) add(call.in, call, false);
    if (writes(call)) add(call.out, call, true);
  }
  return accesses;
}

bool conflict(const Access& a, const Access& b) {
  return a.call != b.call && (a.writes || b.writes) && overlap(a.tensor, b.tensor);
}

}  // namespace rankwise::detail
