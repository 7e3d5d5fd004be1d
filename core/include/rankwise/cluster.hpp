// This header declares Cluster, the description of the hardware whose timing the simulator
// predicts. Programs set it in Config::Sim, and the real backends ignore it.

#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise {

/// The machines and the network that the simulator models. Ranks fill the nodes in order, and nodes
/// fill the racks in order. Each field has the name of its JSON key. Start from preset(), because a
/// default Cluster describes ideal hardware with no latency.
struct Cluster {
  /// The collective algorithms whose cost the simulator charges.
  enum class Algorithms {
    Nccl,   ///< NCCL's rings, trees and in-switch reductions.
    Tcp,    ///< The algorithms of Rankwise's TCP backend.
    Ideal,  ///< One latency for each level of a tree, and data at full bandwidth.
  };

  /// A connection between two ranks or two nodes.
  struct Link {
    double bandwidth = 50e9;             ///< Bytes per second, in each direction.
    std::chrono::nanoseconds latency{};  ///< The one-way latency.
    bool operator==(const Link&) const = default;
  };

  /// A set of nodes whose traffic to other racks shares the same uplinks.
  struct Rack {
    /// The number of nodes in a rack.
    int nodes = 1;
    /// The total bandwidth of the rack's NICs, divided by that of its uplinks.
    double oversubscription = 1;
    /// The latency that is added to traffic that leaves the rack.
    std::chrono::nanoseconds latency{};
    bool operator==(const Rack&) const = default;
  };

  /// The GPU of one rank, as the devices "virtual" and "meta" simulate it. The defaults are the
  /// figures of an H100 SXM.
  struct Gpu {
    std::int64_t memory = std::int64_t{80} << 30;  ///< In bytes.
    double bandwidth = 3.35e12;                    ///< Bytes per second, to and from that memory.
    /// Floating-point operations per second, by the name of a dtype. A dtype that is left out has
    /// the rate of "float32", which must be there.
    std::map<std::string, double, std::less<>> flops = {
        {"bfloat16", 989e12}, {"float16", 989e12}, {"float32", 67e12}, {"float64", 67e12}};
    double host_bandwidth = 64e9;  ///< Bytes per second, for copies to and from the host.
    /// The number of streaming multiprocessors, among which a kernel's tiles are shared out.
    int multiprocessors = 132;
    /// The constants of the cost model of kernels, by name, which `rankwise calibrate` fits. A
    /// constant that is left out has its default.
    std::map<std::string, double, std::less<>> tuning;
    bool operator==(const Gpu&) const = default;
  };

  /// A free-form description for people to read.
  std::string about;
  Algorithms algorithms = Algorithms::Ideal;
  /// The number of nodes. If it is empty, there are as many as the world needs.
  std::optional<int> nodes;
  int ranks_per_node = 1;
  /// The link from a rank to the other ranks of its node.
  Link link;
  /// Whether the node's switch can perform reductions, as NVLink SHARP does.
  bool switch_reduces = false;
  /// One NIC, which connects a node to the other nodes.
  Link nic;
  /// The number of NICs in a node. If it is empty, each rank has one.
  std::optional<int> nics_per_node;
  /// How the nodes are grouped into racks. If it is empty, all nodes are equally near each other.
  std::optional<Rack> rack;
  /// The constants of the software's cost model, by name, which `rankwise calibrate` fits. A
  /// constant that is left out has its default.
  std::map<std::string, double, std::less<>> tuning;
  Gpu gpu;

  /// Returns the names of the built-in clusters, such as "h100".
  static std::vector<std::string> presets();
  /// Returns the built-in cluster of that name. Throws a ConfigError if there is none.
  static Cluster preset(std::string_view name);
  /// Reads a cluster from a JSON file. Throws a ConfigError if the file cannot be read, or for any
  /// reason that parse() does.
  static Cluster load(const std::filesystem::path& file);
  /// Reads a cluster from JSON text. For a bad key or value, it throws a ConfigError that names the
  /// key, its value and the values that are allowed.
  static Cluster parse(std::string_view json);
  /// Returns the preset called `name` if there is one, and otherwise loads the file of that name. A
  /// relative path starts at `folder`. Throws a ConfigError as load() does.
  static Cluster named(const std::string& name, const std::filesystem::path& folder = {});

  /// Returns JSON that parse() reads back to the same values.
  std::string to_json() const;

  bool operator==(const Cluster&) const = default;
};

}  // namespace rankwise
