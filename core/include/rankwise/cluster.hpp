#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise {

/// The machines whose timing the simulator predicts. Ranks fill the nodes in order, and nodes the
/// racks. Fields have the names of their JSON keys. Start from a preset: a default one is ideal.
struct Cluster {
  /// Whose collectives run on it.
  enum class Algorithms {
    Nccl,   ///< NCCL's rings, trees and reductions in the switch.
    Tcp,    ///< Those of Rankwise's TCP backend.
    Ideal,  ///< The textbook's: a latency for each level of a tree, and bytes at full speed.
  };
  /// What data crosses between two ranks, or two nodes.
  struct Link {
    double bandwidth = 50e9;             ///< Bytes a second, each way.
    std::chrono::nanoseconds latency{};  ///< One way.
    bool operator==(const Link&) const = default;
  };
  /// Nodes whose traffic to other racks shares some uplinks.
  struct Rack {
    int nodes = 1;
    /// Its NICs' bandwidth over that of its uplinks.
    double oversubscription = 1;
    std::chrono::nanoseconds latency{};  ///< What leaving it adds.
    bool operator==(const Rack&) const = default;
  };

  std::string about;  ///< Any text, for people.
  Algorithms algorithms = Algorithms::Ideal;
  std::optional<int> nodes;  ///< Empty: as many as the world needs.
  int ranks_per_node = 1;
  Link link;                         ///< From a rank to the others in its node.
  bool switch_reduces = false;       ///< The node's switch can add, as NVLink SHARP does.
  Link nic;                          ///< From a node to the others.
  std::optional<int> nics_per_node;  ///< Empty: one for each rank.
  std::optional<Rack> rack;          ///< Empty: all nodes are equally near.
  /// The software's constants, which `rankwise calibrate` fits. Those left out have defaults.
  std::map<std::string, double, std::less<>> tuning;

  /// The names of the built-in clusters, such as "h100".
  static std::vector<std::string> presets();
  /// One of those, or a cluster from JSON. Each throws a ConfigError that names the key, its value
  /// and what fits.
  static Cluster preset(std::string_view name);
  static Cluster load(const std::filesystem::path& file);
  static Cluster parse(std::string_view json);
  /// A preset, or else a file, which counts from `folder`.
  static Cluster named(const std::string& name, const std::filesystem::path& folder = {});

  /// JSON that parse() reads back to the same values.
  std::string to_json() const;

  bool operator==(const Cluster&) const = default;
};

}  // namespace rankwise
