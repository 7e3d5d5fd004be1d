// Implements new_group and find_group. new_group is a split, after which the members check that
// each has got the group that it listed.

#include "rankwise/groups.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "diagnosis/call_table.hpp"
#include "group/member.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise {
namespace {

/// Builds the error for members that passed different lists. If one member's list names a member
/// that passed another list, the error shows both lists.
MismatchError lists_error(const detail::HelperCall& call, const std::vector<std::string>& lists) {
  std::map<std::string_view, std::vector<int>> holders;
  for (int member = 0; member < std::ssize(lists); ++member)
    holders[lists[member]].push_back(member);
  std::set<std::string_view> disputed;
  for (const auto& [list, members] : holders) {
    const std::vector<int> listed = detail::unpack<int>(list);
    if (std::ranges::find_first_of(listed, members) == listed.end()) continue;
    for (const int member : listed) {
      if (lists.at(member) != list) disputed.insert({list, lists[member]});
    }
  }

  std::vector<detail::RanksLine> lines;
  std::vector<int> blamed;
  for (const std::string_view list : disputed) {
    const std::string text = fmt::format("[{}]", fmt::join(detail::unpack<int>(list), ", "));
    detail::RanksLine& line = lines.emplace_back(detail::RanksLine{{}, detail::shorten(text, 200)});
    for (const int member : holders[list]) line.ranks.push_back(call.group.global_rank(member));
    blamed.insert(blamed.end(), line.ranks.begin(), line.ranks.end());
  }
  std::ranges::sort(lines, {}, &detail::RanksLine::ranks);
  return MismatchError(
      fmt::format("mismatch: ranks disagree about the members of a new group from {}, at {}{}\n"
                  "hint: all who are on a list must pass that list; it counts within that group",
                  detail::quote(call.group.name()), detail::location_of(call.site),
                  detail::ranks_table(lines, 8)),
      detail::sorted_set(blamed));
}

}  // namespace

std::optional<ProcessGroup> new_group(const ProcessGroup& parent, const std::vector<int>& ranks,
                                      std::string name, CallSite site) {
  const detail::HelperCall call("new_group", parent, std::move(site));
  std::vector<bool> seen(parent.size());
  for (const int rank : ranks) {
    call.require_member("listed rank", rank);
    if (seen[rank]) call.refuse(fmt::format("rank {} is listed twice", rank));
    seen[rank] = true;
  }
  const auto position = static_cast<int>(std::ranges::find(ranks, parent.rank()) - ranks.begin());
  const auto members = [&] {
    std::vector<int> in_world = ranks;
    for (int& rank : in_world) rank = parent.global_rank(rank);
    return in_world;
  };
  std::optional<ProcessGroup> group = detail::member_of(parent)->split(
      seen[parent.rank()] ? ranks.front() : -1, position, name, call.site, members);

  bool agreed = !group || *detail::member_of(*group)->group()->members == members();
  call.group.allreduce(call.wrap(std::span(&agreed, 1)), ReduceOp::And, call.site);
  if (!agreed) {
    const std::vector<std::string> lists = call.gather(detail::pack(std::span(ranks)), 0);
    call.throw_on_all_members([&] { return lists_error(call, lists); });
  }
  if (group) detail::Rank::of(parent).register_group(std::move(name), *group);
  return group;
}

std::optional<ProcessGroup> find_group(const ProcessGroup& any, std::string_view name) {
  return detail::Rank::of(any).registered_group(name);
}

}  // namespace rankwise
