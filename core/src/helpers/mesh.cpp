// Implements Mesh with one split for each axis. Ranks are laid out in row-major order, so
// neighbours along the last axis have consecutive ranks.

#include "rankwise/mesh.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "config/mesh_axes.hpp"
#include "diagnosis/call_table.hpp"
#include "group/member.hpp"
#include "helpers/replica_comparison.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise {

using Axes = std::vector<Mesh::Axis>;

namespace {

/// Splits `parent` into the groups whose members differ only along the axes with these `names`.
ProcessGroup split_along(const ProcessGroup& parent, const Axes& axes,
                         const std::vector<std::string_view>& names, const std::string& name,
                         const CallSite& site) {
  // A group's color is its member whose coordinates along those axes are all 0.
  const auto color_of = [&](int member) {
    int stride = parent.size();
    for (const Mesh::Axis& axis : axes) {
      stride /= axis.size;
      if (std::ranges::find(names, axis.name) != names.end())
        member -= member / stride % axis.size * stride;
    }
    return member;
  };
  const int color = color_of(parent.rank());
  const auto members = [&] {
    std::vector<int> ranks;
    for (int member = color; member < parent.size(); ++member) {
      if (color_of(member) == color) ranks.push_back(parent.global_rank(member));
    }
    return ranks;
  };
  ProcessGroup group = detail::member_of(parent)->split(color, 0, name, site, members).value();
  detail::Rank::of(parent).register_group(name, group);
  return group;
}

}  // namespace

Mesh Mesh::from_config(const ProcessGroup& group, CallSite site) {
  const Axes& axes = detail::Rank::of(group).helper_state().mesh;
  if (axes.empty()) {
    throw ConfigError(fmt::format(R"({} needs the config's "mesh", such as {}, but there is none)",
                                  detail::location_of(site), R"({"dp": -1, "tp": 2})"));
  }
  return {group, axes, std::move(site)};
}

Mesh::Mesh(const ProcessGroup& group, Axes axes, CallSite site)
    : parent_(group), axes_(std::move(axes)) {
  const detail::HelperCall call("Mesh", group, std::move(site));
  if (const auto problem = detail::find_mesh_error(axes_, group.size()))
    call.refuse(fmt::format("the axes are {}, but {}", detail::axes_text(axes_), *problem));
  if (const auto rest = std::ranges::find(axes_, detail::kRemainingRanks, &Axis::size);
      rest != axes_.end())
    rest->size = group.size() / detail::product_of_sizes(axes_);
  detail::require_same_text(call, detail::axes_text(axes_), "the axes of a mesh",
                            "all members must give the same axes, in the same order");

  for (const Axis& axis : axes_)
    groups_.push_back(split_along(group, axes_, {axis.name}, axis.name, call.site));
}

bool Mesh::has(std::string_view axis) const {
  return std::ranges::find(axes_, axis, &Axis::name) != axes_.end();
}

ProcessGroup Mesh::operator[](const Name& axis) const {
  const auto found = std::ranges::find(axes_, axis.text, &Axis::name);
  if (found == axes_.end()) {
    detail::HelperCall("Mesh", groups_.front(), axis.site)
        .refuse(
            fmt::format("{} has no axis {}", detail::axes_text(axes_), detail::quote(axis.text)));
  }
  return groups_[found - axes_.begin()];
}

ProcessGroup Mesh::join(const std::vector<std::string>& axes, CallSite site) const {
  for (const std::string& axis : axes) (*this)[{axis, site}];
  std::vector<std::string_view> names;
  for (const Axis& axis : axes_) {
    if (std::ranges::find(axes, axis.name) != axes.end()) names.emplace_back(axis.name);
  }
  const std::string name = fmt::format("{}", fmt::join(names, "+"));
  const detail::HelperCall call("Mesh::join", parent_, std::move(site));
  detail::require_same_text(call, detail::quote(name), "the axes to join",
                            "all members must name the same axes");
  return split_along(parent_, axes_, names, name, call.site);
}

}  // namespace rankwise
