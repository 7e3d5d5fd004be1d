// The constants of the simulator's cost model, which Cluster::tuning overrides by name. The cost
// model reads them, and `rankwise calibrate` fits them. Times are in microseconds, and
// efficiencies are fractions of a link's bandwidth. The defaults follow NCCL's own cost model
// wherever it has the same term.
#pragma once

#include <span>
#include <string_view>

#include "rankwise/cluster.hpp"

namespace rankwise::detail {

struct Tuning {
  /// The constants of one NCCL protocol. The low-latency protocols spend bandwidth on flags.
  struct Protocol {
    double launch;
    double link_hop;  ///< The time that a hop within a node adds to the link's own latency.
    double nic_hop;
    double link_efficiency;
    double nic_efficiency;
  };
  Protocol ll{5, 0.2, 1, 0.3, 0.3};
  Protocol ll128{12, 1.2, 2.5, 0.7, 0.85};
  Protocol simple{9, 3, 8, 0.8, 0.95};

  /// The cost of a rank's own piece of the data, relative to a piece that it sends.
  double own_share = 0.3;
  /// Filling a pipeline takes this factor times sqrt(latency × transmission time).
  double ramp = 0.3;
  /// A link's speed falls with this power of the number of ranks on its node.
  double crowding = 0.01;

  /// In a ring that spans nodes and uses LL, each hop within a node takes at least this fraction of
  /// a network hop.
  double stall = 0.1;
  /// Replaces `stall` for LL128. With Simple, the fraction is 1.
  double ring_stall = 0.3;
  /// Applies to the links within a node, in a ring that spans nodes.
  double ring_efficiency = 0.9;
  double tree_link_efficiency = 0.9;
  double tree_nic_efficiency = 0.7;  ///< Applies to a tree that has inner nodes.
  /// The most that a tree sends through a NIC before the next node starts to pass it on. NCCL has
  /// two channels for a NIC, with chunks of up to 512 KiB.
  double tree_chunk_mib = 1;
  /// A broadcast or a reduce uses few channels unless it spends this extra time.
  double chain_handshake = 1;
  double chain_small_efficiency = 0.9;
  double switch_latency = 25;
  double switch_efficiency = 0.7;

  /// The launch time of sends and receives, whether they are alone or make up a collective.
  double exchange_launch = 6;
  double exchange_link_peer = 0.3;
  double exchange_nic_peer = 3;
  double exchange_link_efficiency = 0.8;
  double exchange_nic_efficiency = 0.9;
  /// Applies to one small message, which needs no handshake.
  double exchange_small_efficiency = 0.02;
  double exchange_handshake = 6;

  double transfer_launch = 1;  ///< The launch time that a single send or receive adds.
  double transfer_handshake = 1;
  double transfer_nic_efficiency = 0.9;
  /// The most that a single transfer sends through any NIC. NCCL gives it two channels, and expects
  /// 14 GB/s of each.
  double transfer_gb_per_s = 28;
  /// Applies to that limit, between NICs that have different positions in their nodes.
  double cross_rail_efficiency = 0.7;

  double tcp_launch = 5;
  double tcp_peer = 3;  ///< The time for each message that a rank sends in a round.
  /// A NIC's speed falls with this power of the number of peers that it serves.
  double tcp_crowding = 0.01;
  double tcp_link_efficiency = 0.9;
  double tcp_nic_efficiency = 0.94;
};

/// The smallest allowed efficiency or rate, here and in GpuTuning. Any other constant may be 0.
constexpr double kMinEfficiency = 1e-6;

/// Describes one member of Tuning, for the code that parses, validates or fits it.
struct TuningParameter {
  /// Says whether measurements on one node can determine the value, or must cross the network.
  enum class Scope { Node, Network };

  std::string_view name;
  /// Returns a reference to this member of the given Tuning.
  double& (*value_in)(Tuning&);
  /// The largest allowed value.
  double max;
  Scope scope;
  /// The family of algorithms whose cost depends on the value.
  Cluster::Algorithms algorithms;
};

std::span<const TuningParameter> tuning_parameters();

/// Returns the defaults with the overrides of `cluster` applied. The cluster must be valid.
Tuning tuning_of(const Cluster& cluster);

}  // namespace rankwise::detail
