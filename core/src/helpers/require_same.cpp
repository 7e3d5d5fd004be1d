// Implements require_same for tensors. It compares their dtypes and shapes first, and then their
// bits, on a copy on the host.

#include "rankwise/require_same.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "group/member.hpp"
#include "helpers/replica_comparison.hpp"
#include "rankwise/detail/hash.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise {
namespace {

using detail::Finding;

std::span<std::uint8_t> bytes_of(const Tensor& tensor) {
  return {static_cast<std::uint8_t*>(tensor.data()),
          detail::has_values(tensor.device()) ? tensor.bytes() : 0};
}

std::vector<Finding> compare_values(const detail::HelperCall& call, const Tensor& own,
                                    int reference_member) {
  const Tensor reference = own.clone();
  call.group.broadcast(call.wrap(bytes_of(reference)), reference_member, call.site);
  const std::span<const std::uint8_t> bytes = bytes_of(own);
  const auto at = std::ranges::mismatch(bytes, bytes_of(reference)).in1;
  if (at == bytes.end()) return {};
  const auto index = (at - bytes.begin()) / static_cast<std::int64_t>(size_of(own.dtype()));
  const std::string mine = detail::element_text(own, index);
  const std::string theirs = detail::element_text(reference, index);
  return {{index, mine == theirs ? fmt::format("index {} is {}, but with other bits", index, mine)
                                 : fmt::format("index {} is {}, not {}", index, mine, theirs)}};
}

}  // namespace

void require_same(const ProcessGroup& group, const Tensor& tensor, CallSite site) {
  const detail::HelperCall call("require_same", group, std::move(site));
  detail::check_local_read(tensor, call.name, call.site);
  detail::member_of(group)->apply_after_event(tensor.device(), call.site);
  // A GPU without values has only its layout compared.
  const bool layout_only = detail::is_gpu(tensor.device()) && !detail::has_values(tensor.device());
  const Tensor own = layout_only ? tensor : detail::on_host(tensor, call.site);
  const auto text_of = [&](const Tensor& like) {
    return own.device() == Device::meta() ? to_string(like) : detail::tensor_text(like);
  };
  const std::string layout = text_of(detail::meta_like(own).named(""));
  const std::uint64_t layout_hash = detail::hash_bytes(layout);
  const std::uint64_t values_hash = detail::fingerprint(own, call.site);
  const std::vector<bool> same = detail::hashes_equal(
      call, {layout_hash, layout_only ? std::nullopt : std::optional(values_hash)});
  const bool same_layout = same[0];
  if (same_layout && same[1]) return;

  const auto compare = [&](int reference_member) {
    if (!same_layout) return compare_texts(call, layout, reference_member);
    const std::vector<Finding> findings =
        compare_values(call, detail::on_host(own, call.site), reference_member);
    return layout_only ? std::vector<Finding>() : findings;
  };
  detail::report_differences(
      call, {same_layout ? values_hash : layout_hash, compare, text_of(own),
             "look for a seed, an input or an update that differs by rank, or a missing wait"});
}

}  // namespace rankwise
