#pragma once

#include <concepts>
#include <source_location>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rankwise/process_group.hpp"

namespace rankwise {

/// A group's members on a grid with named axes. The last axis runs fastest, so it joins neighbours,
/// which share a node:
///
///     const Mesh mesh(world, {{"dp", -1}, {"pp", 2}, {"tp", 4}});
///     mesh["tp"].allreduce(activations);
class Mesh {
 public:
  /// Its name is not empty, not "world", and no other axis's.
  struct Axis {
    std::string name;
    int size = 1;  ///< One axis may have -1, for whatever the others leave.

    bool operator==(const Axis&) const = default;
  };

  /// An axis's name, and the line that asks for it.
  struct Name {
    template <std::convertible_to<std::string_view> Text>
    Name(const Text& name, CallSite at = std::source_location::current())
        : text(name), site(std::move(at)) {}

    std::string_view text;
    CallSite site;
  };

  /// Collective. The sizes multiply to the group's, and all members pass the same axes.
  Mesh(const ProcessGroup& group, std::vector<Axis> axes,
       CallSite site = std::source_location::current());
  /// With the axes of the config's `mesh`. Without that key, it throws a ConfigError.
  static Mesh from_config(const ProcessGroup& group,
                          CallSite site = std::source_location::current());

  /// In order, with the size that a -1 stood for.
  const std::vector<Axis>& axes() const { return axes_; }
  /// Whether an axis has that name.
  bool has(std::string_view axis) const;
  /// The members that differ from this one only along that axis. The group has the axis's name, and
  /// its rank() is this member's coordinate.
  ProcessGroup operator[](const Name& axis) const;
  /// Collective: the members that differ from this one only along these axes, in the mesh's order.
  /// The group has a name such as "dp+cp".
  ProcessGroup join(const std::vector<std::string>& axes,
                    CallSite site = std::source_location::current()) const;

 private:
  ProcessGroup all_;
  std::vector<Axis> axes_;
  std::vector<ProcessGroup> groups_;
};

}  // namespace rankwise
