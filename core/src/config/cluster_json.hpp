// Converts a Cluster from and to JSON. Only the code in core/src/config uses it.
#pragma once

#include <array>
#include <filesystem>
#include <string_view>

#include "config/json_value.hpp"
#include "rankwise/cluster.hpp"

namespace rankwise::detail {

/// The name of each family of algorithms, as a cluster file spells it.
constexpr auto kAlgorithmNames = std::to_array<EnumName<Cluster::Algorithms>>({
    {Cluster::Algorithms::Nccl, "nccl"},
    {Cluster::Algorithms::Tcp, "tcp"},
    {Cluster::Algorithms::Ideal, "ideal"},
});

/// The constants that a cluster, or its GPU, overrides by name.
using TuningValues = decltype(Cluster::tuning);

/// Returns the keys that "gpu.flops" may have, which are the names of all dtypes.
Choices dtype_names();

/// Reads a cluster from a JSON object, the name of a preset, or the path of a file. A relative path
/// starts from `folder`.
Cluster read_cluster(const JsonValue& value, const std::filesystem::path& folder);

nlohmann::ordered_json json_of(const Cluster& cluster);

}  // namespace rankwise::detail
