// Implements ShardedDataParallel by deciding when each unit is gathered and reduced. The order of a
// step's accesses to the units is fixed before the step begins. A member makes the collective calls
// of every access even if its model skips that unit, so members may take different paths through
// the model.

#include "rankwise/train/sharded_data_parallel.hpp"

#include <fmt/format.h>

#include <deque>
#include <set>

#include "optimizers/scaling.hpp"
#include "rankwise/detail/scope_exit.hpp"
#include "rankwise/detail/text.hpp"
#include "sharded/access_vote.hpp"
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
    const bool is_open = open_ && accesses_[next_ - 1] == UnitAccess{unit, false};
    if (!fused || !is_open || lent_) open_access(find_access({unit, backward && !fused}, call));
    {
      const detail::ScopedValue lent(lent_, true);
      lend(state, backward, use, call.site);
    }
    close_unless_deferred();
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

  /// One planned use of a unit that is not resident, in a forward or a backward pass.
  struct UnitAccess {
    std::size_t unit;
    bool backward;

    bool operator==(const UnitAccess&) const = default;
  };

  void begin_step(const StepPlan& plan) override {
    for (const UnitState& state : units_) state.unit.check_masters(step_name(), site());
    resources_.launches_at_once = queued();
    resources_.of_experts = is_experts();
    for (UnitState& state : units_) {
      state.chunks = chunks().join(state.parameter_indices);
      if (state.unit.declaration().resident) state.unit.gather(site());
    }
    for (const StepPass& pass : plan.passes) plan_accesses(pass);
    // Prefetching starts now, because the later stages of a pipeline wait long for their
    // first pass. ZeRO 1 and 2 will hold all weights anyway, so those stages gather all meanwhile.
    const bool gathers_all =
        options_.sharding != Sharding::Weights && plan.stages && plan.stages->size() > 1;
    gather_until(gathers_all ? accesses_.size() : options_.prefetch);
  }

  void plan_accesses(const StepPass& pass) {
    const auto add = [&](std::size_t unit, bool backward) {
      if (!units_[unit].unit.declaration().resident && units_[unit].chunks.has(pass.chunk))
        accesses_.push_back({unit, backward});
    };
    for (std::size_t u = 0; pass.forward && u < units_.size(); ++u) add(u, false);
    for (std::size_t u = units_.size(); pass.backward && u-- > 0;) add(u, true);
    pass_ends_.push_back(accesses_.size());
  }

  void begin_pass() override {
    pass_end_ = pass_ends_.front();
    pass_ends_.pop_front();
    pass_has_accesses_ = next_ < pass_end_;
    // A vote makes the host wait, so in a queued step the members must skip units alike. Idle
    // members cannot do that.
    defers_reductions_ = is_experts() && pass_has_accesses_ && group_.size() > 1 &&
                         (!queued() || has_idle_members());
    if (defers_reductions_) vote_.start(group_, detail::global_ranks(group_));
  }

  void catch_up_with_pass() override {
    if (is_experts()) {
      before_dense_calls();
      vote_.abandon();
    }
    vote_.stop(site());
    skip_until(pass_end_);
    close_access();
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
    accesses_.clear();
    pass_ends_.clear();
    next_ = gathered_ = pass_end_ = 0;
    open_ = false;
    reducing_.clear();
    resources_.launches_at_once = false;
    vote_.abandon();
  }

  void divide_sums(const Tensor& samples, const CallSite& at) override {
    std::vector<Tensor> sums;
    for (const UnitState& state : units_) state.unit.append_sums(sums);
    divide_by_samples(sums, samples, at);
  }

  void before_model_collective(const ModelGroup& group, const Operation& call) override {
    if (in_inner_step()) return;
    // With two parts, begin_pass() has decided who votes.
    if (has_two_parts()) return skip_for_others();
    if (queued() && group.busier.empty()) return vote_.stop(site());
    if (!vote_.is_among(group.shared)) vote_.stop(site());
    skip_for_others();
    if (!pass_has_accesses_ || vote_.is_among(group.shared)) return;
    vote_.start(group_, group.shared);
    // A member that has skipped a unit must not start its reduction before a collective that the
    // others make within the unit's callback.
    defers_reductions_ = true;
    if (call.kind == CallKind::AllToAll && group.busier.empty()) catch_up();
  }

  /// Makes the calls of the accesses that other members want before the model's next collective.
  void skip_for_others() {
    while (const std::optional<std::size_t> wanted = vote_.before_collective(!lent_, site()))
      skip_until(*wanted + 1);
  }

  void before_dense_calls() override {
    while (const std::optional<std::size_t> wanted = vote_.before_dense_calls(!lent_, site()))
      skip_until(*wanted + 1);
  }

  /// Makes the calls of the accesses that another member has made before the voting began.
  void catch_up() {
    const std::uint64_t furthest = vote_.furthest(2 * next_ + (open_ ? 0 : 1), site());
    if (lent_) return;
    skip_until(furthest / 2);
    if (furthest % 2 == 1) close_access();
  }

  void before_inner_step() override { vote_.stop(site()); }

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

  /// Returns the index in `accesses_` of the wanted access. Throws a UsageError unless it is still
  /// to come in the current pass.
  std::size_t find_access(const UnitAccess& wanted, const detail::HelperCall& call) const {
    if (lent_) {
      call.refuse(fmt::format("{} is wanted while {} is lent; join them, or make one resident",
                              name_of(wanted.unit), name_of(accesses_[next_ - 1].unit)));
    }
    for (std::size_t at = next_; at < pass_end_; ++at) {
      if (accesses_[at] == wanted) return at;
    }
    call.refuse(fmt::format(
        "{} is out of order. A forward pass takes units once and in rising order, and a backward "
        "pass then in falling order; a resident unit may come at any time{}",
        name_of(wanted.unit),
        pass().backward ? ""
                        : ". In a pipeline's forward pass, backward() takes only the unit that "
                          "forward() has just had, or a later one"));
  }

  /// Opens the access at index `at`, after the collective calls of those that the model skipped.
  void open_access(std::size_t at) {
    for (std::optional<std::size_t> wanted;
         (wanted = vote_.before_access(at, site())) && *wanted < at;)
      skip_until(*wanted + 1);
    skip_until(at);
    open_next_access();
  }

  void skip_until(std::size_t end) {
    while (next_ < std::min(end, pass_end_)) {
      open_next_access();
      close_unless_deferred();
    }
  }

  /// Closes the access that is open, and waits for the values of the next.
  void open_next_access() {
    close_access();
    announce_calls();
    gather_until(next_ + 1 + options_.prefetch);
    units_[accesses_[next_++].unit].unit.wait_for_values(site());
    open_ = true;
  }

  void close_unless_deferred() {
    if (accesses_[next_ - 1].backward && !defers_reductions_) close_access();
  }

  /// Frees the values of the open access, if there is one, and starts its reduction.
  void close_access() {
    if (!std::exchange(open_, false)) return;
    const auto [unit, backward] = accesses_[next_ - 1];
    UnitState& state = units_[unit];
    if (--state.pending_accesses == 0 && options_.sharding == Sharding::Weights)
      state.unit.free_values(site());
    if (!backward) return;
    announce_calls();
    end_backward(state);
  }

  /// Starts the allgathers of all accesses before index `end`.
  void gather_until(std::size_t end) {
    for (; gathered_ < std::min(end, accesses_.size()); ++gathered_) {
      UnitState& state = units_[accesses_[gathered_].unit];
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

  std::vector<UnitAccess> accesses_;   // All accesses of the step, in order.
  std::size_t next_ = 0;               // The index of the next access to run.
  std::size_t gathered_ = 0;           // The index of the next access to gather for.
  std::size_t pass_end_ = 0;           // The index after the last access of the current pass.
  std::deque<std::size_t> pass_ends_;  // The same for each later pass.
  bool pass_has_accesses_ = false;
  bool open_ = false;  // Whether the access before `next_` has not been closed.
  bool lent_ = false;  // Whether its callback is running.
  AccessVote vote_;
  bool defers_reductions_ = false;  // Whether a backward access stays open until the next access.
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
