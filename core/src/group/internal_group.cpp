// Implements internal_group(). The members agree on the group's id without a call, because it is a
// hash of the purpose and the members.

#include "rankwise/detail/group/internal_group.hpp"

#include <fmt/format.h>

#include "group/member.hpp"
#include "rankwise/detail/util/splitmix.hpp"

namespace rankwise::detail {

ProcessGroup internal_group(const ProcessGroup& any, std::string_view purpose,
                            const std::vector<int>& members, const std::string& name) {
  std::uint64_t key = 0;
  for (const char letter : purpose) key = splitmix64(key + static_cast<unsigned char>(letter));
  for (const int member : members) key = splitmix64(key + static_cast<std::uint64_t>(member));

  Rank& rank = Rank::of(any);
  std::string entry = fmt::format("rankwise/{}/{:016x}", purpose, key);
  if (std::optional<ProcessGroup> known = rank.registered_group(entry)) return *std::move(known);
  ProcessGroup group = rank.make_group(key, name, members);
  rank.register_group(std::move(entry), group);
  return group;
}

std::uint64_t id_of(const ProcessGroup& group) { return member_of(group)->group()->id; }

const std::vector<int>& global_ranks(const ProcessGroup& group) {
  return *member_of(group)->group()->members;
}

bool is_simulated(const ProcessGroup& group) { return Rank::of(group).simulated(); }

bool has_absent_ranks(const ProcessGroup& group) {
  return Rank::of(group).helper_state().has_absent_ranks;
}

}  // namespace rankwise::detail
