// Implements ShardedDataParallel. It gathers and reduces each unit when the step's AccessOrder
// reaches it, and prefetches the units that follow.

#include "rankwise/train/sharded_data_parallel.hpp"

#include <fmt/format.h>

#include <set>

#include "optimizers/scaling.hpp"
#include "rankwise/detail/scope_exit.hpp"
#include "rankwise/detail/text.hpp"
#include "sharded/access_order.hpp"
#include "sharded/sharding_setup.hpp"
#include "step/gradient_sync.hpp"

namespace rankwise::train {
namespace {

/// Gathers and reduces the units during a step.
///
/// For P bytes of weights, a member sends about P bytes to allgather all units, and as many to
/// reduce-scatter them. ZeRO 1 does each once in a step. ZeRO 2 reduce-scatters in every round, and
/// ZeRO 3 also allgathers twice in every round.
class ShardSync : public detail::GradientSync {
 public:
  using Use = ShardedDataParallel::Use;

  ShardSync(const ProcessGroup& group, const std::vector<Unit>& units,
            const ShardingOptions& options, const AssignmentOptions& assignment_options,
            const CallSite& site)
      : GradientSync(group, assignment_options, options.separate_model,
                     assignment_options.shard_size < group.size() ? "reduce_scatter+allreduce"
                                                                  : "reduce_scatter"),
        options_(options),
        resources_(make_resources(group_, units, options, assignment().rounds, site)) {
    gradient_device_ = resources_.device;
    for (const Unit& unit : units) {
      UnitState& state =
          units_.emplace_back(UnitState{ShardedUnit(units_.size(), unit, resources_, site)});
      for (std::size_t i = 0; i < unit.parameters.size(); ++i) {
        const Declaration& p = unit.parameters[i];
        state.parameter_indices.push_back(register_parameter(
            {p.name, p.dtype, piece_of(p), p.frozen ? nullptr : state.unit.used(i)}));
      }
      for (Parameter& local : state.unit.local_parameters()) {
        sums_.push_back(local.gradient);
        parameters_.push_back(std::move(local));
      }
    }
    publish_parameters(resources_.replicate_group);
  }

  void initialize(const ShardedDataParallel::Initialize& fill, const CallSite& site) {
    for (std::size_t u = 0; u < units_.size(); ++u) {
      units_[u].unit.initialize(
          [&](const Parameters& whole) {
            if (fill) fill(u, whole);
          },
          group_, site);
    }
  }

  /// Implements ShardedDataParallel::forward() and backward().
  void use_unit(std::size_t unit, bool backward, const Use& use, CallSite site) {
    const detail::HelperCall call(backward ? "backward" : "forward", group_, std::move(site));
    if (unit >= units_.size())
      call.refuse(fmt::format("there is no unit {} of {}", unit, units_.size()));
    if (backward && !in_step()) call.refuse("call it from within compute_gradients");
    UnitState& state = units_[unit];
    if (!in_step()) return use_outside_step(state, use, call);
    const detail::ScopedValue in_model(*in_model_, false);
    const bool resident = state.unit.declaration().resident;
    if (!state.chunks.has(pass().chunk) && (backward || !resident)) {
      call.refuse(fmt::format("chunk {} lists no parameter of {}; add them to its `parameters`",
                              pass().chunk, name_of(unit)));
    }
    if (resident) {
      state.unit.wait_for_values(call.site);
      return lend(state, backward, use, call.site);
    }

    // A pipeline's forward pass has no backward accesses. A fused loss takes the unit's forward
    // access instead, or shares it with the forward() just before.
    const bool fused = backward && !pass().backward;
    if (!fused || !order_->is_open({unit, false}) || order_->lent_unit())
      order_->open(find_access({unit, backward && !fused}, call));
    order_->lend([&] { lend(state, backward, use, call.site); });
  }

  std::size_t bytes() const {
    std::size_t total = resources_.bytes();
    for (const UnitState& state : units_) total += state.unit.bytes();
    return total;
  }

 private:
  struct UnitState {
    ShardedUnit unit;
    // What register_parameter() returned for the unit's parameters.
    std::vector<std::size_t> parameter_indices;
    // The number of unfinished accesses for which the unit has been gathered.
    int pending_accesses = 0;
    // The rounds, not yet reduced, in which the model has called backward() on the unit.
    std::set<int> used_rounds;
    // The chunks that use the unit in the current step.
    ChunkSet chunks{1, true};
  };

  void begin_step(const StepPlan& plan) override {
    for (const UnitState& state : units_) state.unit.check_masters(step_name(), site());
    resources_.launches_at_once = queued();
    resources_.of_experts = is_experts();
    for (UnitState& state : units_) {
      state.chunks = chunks().join(state.parameter_indices);
      if (state.unit.declaration().resident) state.unit.gather(site());
    }
    order_.emplace(
        group_, site(), [this](std::size_t index) { open_access(index); },
        [this](const UnitAccess& access) { close_access(access); });
    for (const StepPass& pass : plan.passes) order_->add_pass(accesses_of(pass));
    // Prefetching starts now, because the later stages of a pipeline wait long for their
    // first pass. ZeRO 1 and 2 will hold all weights anyway, so those stages gather all meanwhile.
    const bool gathers_all =
        options_.sharding != Sharding::Weights && plan.stages && plan.stages->size() > 1;
    gather_until(gathers_all ? order_->accesses().size() : options_.prefetch);
  }

  std::vector<UnitAccess> accesses_of(const StepPass& pass) const {
    std::vector<UnitAccess> accesses;
    const auto add = [&](std::size_t unit, bool backward) {
      if (!units_[unit].unit.declaration().resident && units_[unit].chunks.has(pass.chunk))
        accesses.push_back({unit, backward});
    };
    for (std::size_t u = 0; pass.forward && u < units_.size(); ++u) add(u, false);
    for (std::size_t u = units_.size(); pass.backward && u-- > 0;) add(u, true);
    return accesses;
  }

  // A vote makes the host wait, so in a queued step the members must skip units alike. Idle members
  // cannot do that.
  void begin_pass() override {
    order_->begin_pass(is_experts() && group_.size() > 1 && (!queued() || has_idle_members()));
  }

  void catch_up_with_pass() override {
    if (is_experts()) {
      before_dense_calls();
      order_->abandon_vote();
    }
    order_->finish_pass();
  }

  void end_pass() override {
    if (!pass().backward) return;
    for (UnitState& state : units_) {
      if (state.unit.declaration().resident && state.chunks.has(pass().chunk)) end_backward(state);
    }
    if (pass().round == assignment().rounds - 1 && pass().chunk == 0) finish_reduction();
  }

  void end_step() override {
    for (UnitState& state : units_) {
      state.unit.free_values(site());
      state.unit.wait_for_sums(site());
    }
  }

  void release_step() noexcept override {
    for (UnitState& state : units_) {
      state.unit.release_buffers();
      state.pending_accesses = 0;
      state.used_rounds.clear();
    }
    order_.reset();
    gathered_ = 0;
    reducing_.clear();
    resources_.launches_at_once = false;
  }

  void divide_sums(const Tensor& samples, const CallSite& at) override {
    std::vector<Tensor> sums;
    for (const UnitState& state : units_) state.unit.append_sums(sums);
    divide_by_samples(sums, samples, at);
  }

  void before_model_collective(const ModelGroup& group, const Operation& call) override {
    if (in_inner_step()) return;
    // With two parts, begin_pass() has decided who votes.
    if (has_two_parts()) return order_->skip_for_others();
    if (queued() && group.busier.empty()) return order_->stop_vote();
    order_->vote_among(group, call);
  }

  void before_dense_calls() override { order_->skip_before_dense_calls(); }
  void before_inner_step() override { order_->stop_vote(); }

  void use_outside_step(UnitState& state, const Use& use, const detail::HelperCall& call) {
    state.unit.check_masters(call.name, call.site);
    ++state.pending_accesses;
    const detail::ScopeExit release([&] {
      if (--state.pending_accesses == 0) state.unit.release_buffers();
    });
    {
      const detail::ScopedValue own_calls(gathers_outside_step_, true);
      state.unit.gather(call.site);
    }
    state.unit.wait_for_values(call.site);
    use(state.unit.whole(std::nullopt, call.site));
    if (state.pending_accesses == 1) state.unit.free_values(call.site);
  }

  void lend(UnitState& state, bool backward, const Use& use, const CallSite& at) {
    if (backward) state.used_rounds.insert(pass().round);
    const Parameters lent =
        state.unit.whole(backward ? std::optional(pass().round) : std::nullopt, at);
    const detail::ScopedValue in_model(*in_model_, true);
    use(lent);
  }

  std::string name_of(std::size_t unit) const {
    return fmt::format("unit {} ({})", unit, detail::quote(units_[unit].unit.declaration().name));
  }

  /// Returns the index of the wanted access. Throws a UsageError unless it is still
  /// to come in the current pass.
  std::size_t find_access(const UnitAccess& wanted, const detail::HelperCall& call) const {
    if (const std::optional<std::size_t> lent = order_->lent_unit()) {
      call.refuse(fmt::format("{} is wanted while {} is lent; join them, or make one resident",
                              name_of(wanted.unit), name_of(*lent)));
    }
    if (const std::optional<std::size_t> index = order_->find(wanted)) return *index;
    call.refuse(fmt::format(
        "{} is out of order. A forward pass takes units once and in rising order, and a backward "
        "pass then in falling order; a resident unit may come at any time{}",
        name_of(wanted.unit),
        pass().backward ? ""
                        : ". In a pipeline's forward pass, backward() takes only the unit that "
                          "forward() has just had, or a later one"));
  }

  void open_access(std::size_t index) {
    announce_calls();
    gather_until(index + 1 + options_.prefetch);
    units_[order_->accesses()[index].unit].unit.wait_for_values(site());
  }

  void close_access(const UnitAccess& access) {
    UnitState& state = units_[access.unit];
    if (--state.pending_accesses == 0 && options_.sharding == Sharding::Weights)
      state.unit.free_values(site());
    if (!access.backward) return;
    announce_calls();
    end_backward(state);
  }

  /// Starts the allgathers of all accesses before index `end`.
  void gather_until(std::size_t end) {
    const std::vector<UnitAccess>& accesses = order_->accesses();
    for (; gathered_ < std::min(end, accesses.size()); ++gathered_) {
      UnitState& state = units_[accesses[gathered_].unit];
      ++state.pending_accesses;
      state.unit.gather(site());
    }
  }

  /// Unless a lower chunk is still to add to the unit's gradients, finishes the previous unit's
  /// reduction and starts this one's. That then overlaps with the backward pass of the next unit.
  void end_backward(UnitState& state) {
    if (!state.used_rounds.contains(pass().round)) {
      for (const std::size_t index : state.parameter_indices) set_unused(index);
    }
    if (state.chunks.lowest() != pass().chunk) return;
    state.used_rounds.erase(pass().round);
    // With no buffer to free and no allreduce to start, a wait would only delay the backward pass.
    if (resources_.reduces_each_round || resources_.replicate_group || options_.gradient_dtype)
      finish_reduction();
    for (const Tensor& gradients : state.unit.start_reduction(pass().round, idle(), site()))
      record_reduction(gradients);
    if (resources_.reduces_each_round || pass().round == assignment().rounds - 1)
      reducing_.push_back(&state.unit);
  }

  void finish_reduction() {
    for (ShardedUnit* unit : reducing_) unit->finish_reduction(site());
    reducing_.clear();
  }

  ShardingOptions options_;
  ShardResources resources_;
  std::vector<UnitState> units_;

  std::optional<AccessOrder> order_;    // It exists only during a step.
  std::size_t gathered_ = 0;            // The index of the next access to gather for.
  std::vector<ShardedUnit*> reducing_;  // The units whose reductions are in flight.
};

ShardSync& shard_sync(detail::GradientSync& sync) { return static_cast<ShardSync&>(sync); }

}  // namespace

ShardedDataParallel::ShardedDataParallel(const ProcessGroup& group, const std::vector<Unit>& units,
                                         const Initialize& initialize,
                                         const ShardingOptions& options, CallSite site)
    : Replicas(std::make_shared<ShardSync>(group, units, options,
                                           assignment_options_of(group, options), site)) {
  shard_sync(sync()).initialize(initialize, site);
}

void ShardedDataParallel::forward(std::size_t unit, const Use& use, CallSite site) {
  shard_sync(sync()).use_unit(unit, false, use, std::move(site));
}

void ShardedDataParallel::backward(std::size_t unit, const Use& use, CallSite site) {
  shard_sync(sync()).use_unit(unit, true, use, std::move(site));
}

std::size_t ShardedDataParallel::bytes() const { return shard_sync(sync()).bytes(); }

}  // namespace rankwise::train
