// Implements HelperCall. Bytes of unknown size take one collective for the sizes, and one for the
// bytes. In a gather or a scatter only the root holds all sizes, so that a simulated world's time
// and memory stay linear in its size. A third collective then tells all members of a size past the
// limit.

#include "rankwise/detail/helpers/helper_call.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "diagnosis/call_table.hpp"
#include "group/calls.hpp"
#include "group/member.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/object.hpp"

namespace rankwise::detail {
namespace {

/// Every member knows the size by now, so all of them throw.
void require_object_size(const HelperCall& call, int member, std::int64_t bytes) {
  if (static_cast<std::uint64_t>(bytes) <= kMaxObjectBytes) return;
  const int rank = call.group.global_rank(member);
  throw UsageError(
      fmt::format("{} at {}: rank {} has an object of {} bytes, and the limit is {} "
                  "MiB; send it as a tensor",
                  call.name, location_of(call.site), rank, bytes, kMaxObjectBytes >> 20),
      {rank});
}

/// A collective after which all members throw if any has an object past the limit. It has no root,
/// so `root` goes into the tensor's name, where members that disagree about it get a mismatch.
void require_own_object_size(const HelperCall& call, std::int64_t bytes, int root) {
  int too_large = static_cast<std::uint64_t>(bytes) > kMaxObjectBytes ? call.group.rank() : -1;
  const std::string label = fmt::format("{}, root {}", call.name, root);
  call.group.allreduce(call.wrap(std::span(&too_large, 1)).named(label), ReduceOp::Max, call.site);
  if (too_large < 0) return;
  call.group.broadcast(call.wrap(std::span(&bytes, 1)), too_large, call.site);
  require_object_size(call, too_large, bytes);
}

std::vector<std::string> cut_into_pieces(const std::string& joined, const Rows& sizes) {
  std::vector<std::string> pieces;
  pieces.reserve(sizes.size());
  for (std::size_t member = 0, at = 0; member < sizes.size(); at += sizes[member++])
    pieces.push_back(joined.substr(at, sizes[member]));
  return pieces;
}

std::vector<std::string> allgather_pieces(const HelperCall& call, std::string_view bytes) {
  const std::int64_t own = std::ssize(bytes);
  Rows sizes(call.group.size());
  call.group.allgather(call.wrap(std::span(&own, 1)), call.wrap(std::span(sizes)), call.site);
  for (int member = 0; member < call.group.size(); ++member)
    require_object_size(call, member, sizes[member]);
  std::string joined(std::reduce(sizes.begin(), sizes.end()), '\0');
  call.group.allgather(call.wrap(std::span(bytes)), call.wrap(std::span(joined)), sizes, call.site);
  return cut_into_pieces(joined, sizes);
}

}  // namespace

std::string HelperCall::location() const { return location_of(site); }

void HelperCall::refuse(std::string_view reason) const {
  calls::refuse(name, member_of(group)->at(site), reason);
}

void HelperCall::require_member(std::string_view role, int rank) const {
  if (rank < 0 || rank >= group.size())
    refuse(calls::no_member(*member_of(group)->group(), role, rank));
}

void HelperCall::require_whole_world() const {
  const int size = Rank::of(group).identity().size;
  if (group.size() == size) return;
  refuse(fmt::format("its group has {} of the world's {} ranks, but it needs all of them",
                     group.size(), size));
}

std::string HelperCall::broadcast(std::string_view bytes, int root) const {
  require_member("root", root);
  std::int64_t size = std::ssize(bytes);
  group.broadcast(wrap(std::span(&size, 1)), root, site);
  require_object_size(*this, root, size);
  std::string result = group.rank() == root ? std::string(bytes) : std::string(size, '\0');
  group.broadcast(wrap(std::span(result)), root, site);
  return result;
}

std::vector<std::string> HelperCall::gather(std::string_view bytes, std::optional<int> root) const {
  if (!root) return allgather_pieces(*this, bytes);
  require_member("root", *root);
  const std::int64_t own = std::ssize(bytes);
  require_own_object_size(*this, own, *root);
  Rows sizes(group.rank() == *root ? group.size() : 0);
  group.gather(wrap(std::span(&own, 1)), wrap(std::span(sizes)), *root, site);
  std::string joined(std::reduce(sizes.begin(), sizes.end()), '\0');
  group.gather(wrap(std::span(bytes)), wrap(std::span(joined)), sizes, *root, site);
  return cut_into_pieces(joined, sizes);
}

std::string HelperCall::scatter(std::span<const std::string_view> all, int root) const {
  require_member("root", root);
  Rows sizes;
  if (group.rank() == root) {
    if (std::ssize(all) != group.size())
      refuse(fmt::format("the root has {} objects for {} members", all.size(), group.size()));
    for (const std::string_view piece : all) sizes.push_back(std::ssize(piece));
  }
  std::int64_t largest = sizes.empty() ? 0 : std::ranges::max(sizes);
  group.broadcast(wrap(std::span(&largest, 1)), root, site);
  require_object_size(*this, root, largest);

  std::int64_t own = 0;
  group.scatter(wrap(std::span(sizes)), wrap(std::span(&own, 1)), root, site);
  std::string joined;
  for (std::size_t member = 0; member < sizes.size(); ++member) joined += all[member];
  std::string bytes(own, '\0');
  group.scatter(wrap(std::span(joined)), wrap(std::span(bytes)), sizes, root, site);
  return bytes;
}

void HelperCall::throw_on_all_members(const std::function<MismatchError()>& make) const {
  const Error shared = share_error(group.rank() == 0 ? make() : MismatchError(""), 0);
  throw MismatchError(shared.what(), shared.ranks());
}

Error HelperCall::share_error(const Error& own, int root) const {
  const std::string text = broadcast(own.what(), root);
  std::vector<int> blamed = unpack<int>(broadcast(pack(std::span(own.ranks())), root));
  try {
    group.barrier(site);
  } catch (const PeerError&) {  // NOLINT(bugprone-empty-catch): that member has thrown already.
  }
  return Error(text, std::move(blamed));
}

void HelperCall::report_sync(TraceEvent event) const {
  event.kind = TraceEvent::Kind::GradientSync;
  event.group = group.name();
  event.group_size = group.size();
  event.file = site.file();
  event.line = site.line();
  Rank::of(group).end_sync(std::move(event));
}

}  // namespace rankwise::detail
