// Implements layout.hpp.

#include "layout.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <rankwise/groups.hpp>

namespace gpt {
namespace {

using rankwise::Mesh;
using rankwise::ProcessGroup;

constexpr std::array<std::string_view, 6> kAxes{"dp", "fsdp", "pp", "tp", "cp", "ep"};

bool has_axis(const std::vector<Mesh::Axis>& axes, std::string_view name) {
  return std::ranges::count(axes, name, &Mesh::Axis::name) > 0;
}

std::vector<Mesh::Axis> with_all_axes(std::vector<Mesh::Axis> axes) {
  if (axes.empty()) axes = {{"dp", -1}};
  for (const Mesh::Axis& axis : axes) {
    if (std::ranges::count(kAxes, axis.name) == 0) {
      throw std::runtime_error(fmt::format("the mesh has the axis \"{}\", which is none of {}",
                                           axis.name, fmt::join(kAxes, ", ")));
    }
  }
  for (const std::string_view name : kAxes) {
    if (!has_axis(axes, name)) axes.push_back({std::string(name), 1});
  }
  return axes;
}

/// Works as Mesh::join() does, but orders the members by `names`, of which the last varies fastest.
ProcessGroup join_in_order(const ProcessGroup& world, const Mesh& mesh,
                           const std::vector<std::string>& names) {
  std::vector<int> ranks{world.rank()};
  for (const std::string& name : names) {
    const ProcessGroup axis = mesh[name];
    std::vector<int> longer;
    for (const int rank : ranks) {
      for (int i = 0; i < axis.size(); ++i)
        longer.push_back(rank + world.group_rank(axis.global_rank(i)).value() - world.rank());
    }
    ranks = std::move(longer);
  }
  return new_group(world, ranks, fmt::to_string(fmt::join(names, "+"))).value();
}

}  // namespace

int ranks_of(const Axes& axes) {
  int ranks = 1;
  for (const Mesh::Axis& axis : axes) ranks *= axis.size;
  return ranks;
}

Axes fitted(Axes axes, int ranks, std::int64_t micro_batches) {
  const auto size_of = [&](std::string_view name) {
    return has_axis(axes, name) ? std::ranges::find(axes, name, &Mesh::Axis::name)->size : 1;
  };
  // Beside a "cp" that is no power of two, the weights depend on the size of "fsdp".
  const bool adapts_fsdp = !has_axis(axes, "dp") && has_axis(axes, "fsdp") &&
                           std::has_single_bit(static_cast<unsigned>(size_of("cp")));
  const std::string_view adapted_name = adapts_fsdp ? "fsdp" : "dp";
  for (const Mesh::Axis& axis : axes) {
    if (axis.size != -1 || axis.name == adapted_name) continue;
    throw std::runtime_error(fmt::format(
        R"(the mesh's axis "{}" needs a fixed size, because an elastic job resizes only "{}")",
        axis.name, adapted_name));
  }
  auto adapted = std::ranges::find(axes, adapted_name, &Mesh::Axis::name);
  if (adapted == axes.end()) adapted = axes.insert(axes.begin(), {"dp"});
  adapted->size = 1;
  adapted->size = std::max(ranks / ranks_of(axes), 1);

  // Experts on several ranks need the same number of micro-batches on each rank.
  const auto is_even = [&] {
    return micro_batches % (size_of("dp") * size_of("fsdp") * size_of("ep")) == 0;
  };
  while (adapted->size > 1 && size_of("ep") > 1 && !is_even()) --adapted->size;
  return axes;
}

// With "ep" slowest, the same micro-batches meet at an expert however many ranks "dp" has.
Layout::Layout(const ProcessGroup& world, const std::vector<Mesh::Axis>& axes)
    : mesh(world, with_all_axes(axes)),
      is_sharded(has_axis(axes, "fsdp") || mesh["cp"].size() > 1),
      dense_replicas(join_in_order(world, mesh, {"ep", "dp", "fsdp", "cp"})),
      expert_replicas(join_in_order(world, mesh, {"dp", "fsdp", "cp"})) {}

}  // namespace gpt
