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
      accesses.push_back({&tensor, &call, written});
  };
  for (const Operation& call : calls) {
    if (!writes(call) || !same_memory(call.in, call.out)) add(call.in, call, false);
    if (writes(call)) add(call.out, call, true);
  }
  return accesses;
}

bool conflict(const Access& a, const Access& b) {
  return a.call != b.call && (a.writes || b.writes) && overlap(*a.tensor, *b.tensor);
}

}  // namespace rankwise::detail
