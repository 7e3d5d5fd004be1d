// Implements the checks of ShardingOptions, and splits the groups that the units use.

#include "sharded/sharding_setup.hpp"

#include <fmt/format.h>

#include "parameters/trainable.hpp"
#include "rankwise/detail/driver.hpp"
#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/detail/group/exact_reductions.hpp"
#include "rankwise/groups.hpp"
#include "rankwise/object.hpp"

namespace rankwise::train {
namespace {

/// Callers may cast a ZeRO stage to Sharding, so a value need not be one of the enumerators.
bool is_enumerator(Sharding sharding) {
  return sharding == Sharding::Optimizer || sharding == Sharding::Gradients ||
         sharding == Sharding::Weights;
}

/// Describes everything that decides which calls a member makes and what their elements mean. The
/// members compare this description.
nlohmann::json plan_of(const std::vector<Unit>& units, const ShardingOptions& options,
                       const AssignmentOptions& assignment_options) {
  nlohmann::json plan{{"sharding", static_cast<int>(options.sharding)},
                      {"shard_size", assignment_options.shard_size},
                      {"prefetch", options.prefetch},
                      {"micro_batches", options.micro_batches},
                      {"tree_order", options.tree_order},
                      {"context_size", options.context_size},
                      {"separate_model", options.separate_model}};
  if (options.gradient_dtype) plan["gradient_dtype"] = to_string(*options.gradient_dtype);
  for (const Unit& unit : units) {
    nlohmann::json parameters = nlohmann::json::array();
    for (const Declaration& p : unit.parameters) {
      parameters.push_back(fmt::format("{} {}{}{}{}", p.name, to_string(p.dtype),
                                       to_string(p.shape), position_text(part_of(p)),
                                       p.frozen ? " (frozen)" : ""));
    }
    plan["units"].push_back(
        {{"name", unit.name}, {"resident", unit.resident}, {"parameters", std::move(parameters)}});
  }
  return plan;
}

}  // namespace

AssignmentOptions assignment_options_of(const ProcessGroup& group, const ShardingOptions& options) {
  if (!is_enumerator(options.sharding))
    throw UsageError(fmt::format("there is no sharding {}", static_cast<int>(options.sharding)));
  if (options.prefetch < 0)
    throw UsageError(fmt::format("prefetch is {}, below 0", options.prefetch));
  require_gradient_dtype(options.gradient_dtype, options.tree_order);
  if (options.accumulate_in_place && options.tree_order)
    throw UsageError(
        "with accumulate_in_place the model orders the sums, so tree_order cannot hold");
  const int shard_size = options.shard_size == 0 ? group.size() : options.shard_size;
  return {.members = group.size(),
          .micro_batches = options.micro_batches,
          .tree_order = options.tree_order,
          .context_size = options.context_size,
          .shard_size = shard_size,
          .reduces_each_round = options.sharding != Sharding::Optimizer && shard_size > 1,
          .elastic = detail::elastic_member_of(group) != nullptr};
}

ShardResources make_resources(const ProcessGroup& group, const std::vector<Unit>& units,
                              const ShardingOptions& options, int rounds, const CallSite& site) {
  const AssignmentOptions assignment_options = assignment_options_of(group, options);
  require_declarations(units);
  require_same(group, plan_of(units, options, assignment_options), site);

  const int shard_size = assignment_options.shard_size;
  ShardResources resources{.shard_group = group,
                           .device = options.device.value_or(group.device()),
                           .rounds = rounds,
                           .tree_order = options.tree_order,
                           .reduces_each_round = assignment_options.reduces_each_round,
                           .accumulates_in_place = options.accumulate_in_place};
  if (shard_size < group.size()) {
    const auto split = [&](int first, int stride, int count) {
      std::vector<int> members(count);
      for (int i = 0; i < count; ++i) members[i] = first + i * stride;
      const ProcessGroup part = new_group(group, members, {}, site).value();
      return options.tree_order ? detail::exact_reductions(part) : part;
    };
    resources.shard_group = split(group.rank() / shard_size * shard_size, 1, shard_size);
    resources.replicate_group =
        split(group.rank() % shard_size, shard_size, group.size() / shard_size);
  }
  const bool on_gpu = detail::is_gpu(resources.device);
  const detail::CollectiveMemory memory(resources.shard_group, on_gpu, site);
  resources.weights = BufferPool(memory);
  resources.wide_gradients = BufferPool(memory);
  resources.to_shards = {options.gradient_dtype, resources.shard_group,
                         std::int64_t{resources.reduces_each_round ? 1 : rounds} * shard_size,
                         memory};
  if (resources.replicate_group) {
    resources.to_replicas = {options.gradient_dtype,
                             *resources.replicate_group,
                             std::int64_t{rounds} * group.size(),
                             {}};
  }
  if (!resources.reduces_each_round && shard_size > 1) {
    resources.sums = memory;
  } else if (resources.replicate_group) {
    resources.sums = detail::CollectiveMemory(*resources.replicate_group, on_gpu, site);
  }
  return resources;
}

}  // namespace rankwise::train
