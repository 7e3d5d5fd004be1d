// GradientSync, the part of a training step that plain and sharded data parallelism share. Replicas
// owns one, and Pipeline runs it with its own order of passes. It has no lock, and only the thread
// that uses the Replicas may call it.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "drift/watches.hpp"
#include "model_calls/idle_check.hpp"
#include "model_calls/member_set.hpp"
#include "model_calls/token_exchanges.hpp"
#include "parameters/gradient_status.hpp"
#include "rankwise/detail/group/call_observer.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/train/state.hpp"
#include "step/chunk_map.hpp"
#include "step/micro_batch_assignment.hpp"
#include "step/step_counts.hpp"
#include "step/step_plan.hpp"
#include "step/tied_weights.hpp"
#include "util/buffer_pool.hpp"

namespace rankwise::detail {

/// Runs one step of data parallelism. It runs the passes, counts the samples and the uses of each
/// parameter over all members, and emits the GradientSync event. A subclass reduces the gradients
/// in the hooks.
///
/// After add_experts(), a step has two parts: this dense object and the experts'. The dense one
/// runs the step, takes both parts through each phase, and gives both its count of samples.
///
/// added_experts.cpp has the functions that join the two, model_calls.cpp those that watch the
/// model's own calls, and nested_steps.cpp those that relate the separate steps of several objects.
class GradientSync : public CallObserver, public std::enable_shared_from_this<GradientSync> {
 public:
  /// Is called for each pass in turn, and runs the user's code unless the round is idle. After a
  /// round's last pass, it returns the number of samples, on the host or on counts_device().
  using Work = std::function<Tensor(const train::StepPass&)>;

  GradientSync(const GradientSync&) = delete;
  GradientSync& operator=(const GradientSync&) = delete;

  /// Collective: runs one step, and returns its number of samples over all members, on
  /// counts_device().
  Tensor run(const train::StepPlan& plan, const Work& work, CallSite site);
  Device counts_device(bool queued) const {
    return queued ? train::counts_device_for(gradient_device_) : Device::cpu();
  }
  /// These two implement the functions of Replicas with the same names.
  void add_experts(const std::shared_ptr<GradientSync>& experts, CallSite site);
  void unused(std::string_view name);

  void before_calls(std::span<const Operation> batch, bool host_only) override;
  /// Refuses a call of Halo or Ring whose members have different micro-batches in a running step.
  static void require_one_context(const HelperCall& call);

  const ProcessGroup& group() const { return group_; }
  const train::MicroBatchAssignment& assignment() const { return assignment_; }
  /// This function and state() include the experts' parameters.
  const train::Parameters& parameters() const { return all_parameters_; }
  /// Notes that the program has got the parameters or the state, to which no experts can be added.
  void note_listing() { was_listed_ = true; }
  train::State state() const;

 protected:
  /// `algorithm` names the reduction in the GradientSync event.
  GradientSync(const ProcessGroup& group, const train::AssignmentOptions& options,
               bool separate_model, std::string algorithm);

  /// Runs between two steps, if the member has been given more micro-batches.
  virtual void after_new_assignment(const CallSite& /*site*/) {}
  /// Runs before the first pass of a step.
  virtual void begin_step(const train::StepPlan& plan) = 0;
  /// These two run before and after each pass, also in idle rounds.
  virtual void begin_pass() = 0;
  virtual void end_pass() = 0;
  /// Runs before end_pass() of either part, and makes the calls for what the model has left out.
  virtual void catch_up_with_pass() {}
  /// Waits for the reductions, which leave their results in `sums_`.
  virtual void end_step() = 0;
  /// Releases the step's handles and buffers. It runs in every step, also while an exception
  /// unwinds.
  virtual void release_step() noexcept = 0;
  /// Sets the gradients to `sums_` divided by `samples`. It may run after the step has ended.
  virtual void divide_sums(const Tensor& samples, const CallSite& site) = 0;
  /// Runs before the model makes a collective with other members of the dense part's group.
  virtual void before_model_collective(const train::ModelGroup& group, const Operation& call) = 0;
  /// Runs before the model starts a step of another object.
  virtual void before_inner_step() {}
  /// Runs on the experts' part, before the dense part makes collectives within a pass.
  virtual void before_dense_calls() {}
  /// The dense part calls this at places that all its members reach in the same order.
  void announce_calls() const {
    if (experts_) experts_->before_dense_calls();
  }

  /// Registers a parameter, and returns its index. All members must register their parameters in
  /// the same order.
  std::size_t register_parameter(train::ModelParameter parameter);
  /// Ends the construction, once `parameters_` is complete. If there are `replicas`, all their
  /// members hold the same `parameters_`, which the simulator checks.
  void publish_parameters(const std::optional<ProcessGroup>& replicas);
  /// Returns the index of parameter `name`. Throws a UsageError that names the public `function` if
  /// no trained parameter has that name, or if no backward pass is running.
  std::size_t index_in_backward(std::string_view function, std::string_view name) const;
  void set_unused(std::size_t index) { unused_[index] = true; }
  /// Notes for the GradientSync event that a reduction of `gradients` starts now.
  void record_reduction(const Tensor& gradients);

  bool in_step() const { return step_.has_value(); }
  /// Returns the current pass. This function and the next seven are valid only during a step.
  const train::StepPass& pass() const { return step_->pass; }
  /// Returns whether this member has no micro-batch in the current round.
  bool idle() const { return pass().round >= std::ssize(assignment_.micro_batches); }
  const HelperCall& step_call() const { return step_->call; }
  const CallSite& site() const { return step_->call.site; }
  const std::string& step_name() const { return step_->call.name; }
  train::ChunkMap& chunks() { return step_->chunks; }
  bool queued() const { return step_->queued; }
  bool in_inner_step() const { return step_->inner_steps > 0; }
  /// Returns whether an earlier step of this object has been queued.
  bool has_queued() const { return has_queued_; }
  /// Returns the number of finished steps, which a checkpoint restores.
  std::int64_t steps() const { return steps_.values<const std::int64_t>().front(); }
  /// Returns whether this object is the experts' part of another's steps, or either part.
  bool is_experts() const { return !dense_.expired(); }
  bool has_two_parts() const { return experts_ || is_experts(); }
  /// Returns whether any member of the dense part's group is idle in any round.
  bool has_idle_members() const;

  /// The group's reductions are exact under `tree_order`.
  ProcessGroup group_;
  train::Parameters parameters_;
  /// For each of `parameters_`, where its gradient is summed. It is empty for a frozen one.
  std::vector<Tensor> sums_;
  /// The device of all gradients. It is the host if they are on several.
  Device gradient_device_;
  /// It is empty, or a flag on that GPU that makes queued steps invalid. See StepCounts::add().
  Tensor invalid_;
  /// Whether the model's code is running, so that a call made now is the model's. Both parts share
  /// the flag.
  std::shared_ptr<bool> in_model_ = std::make_shared<bool>(false);
  /// Whether this object is making a call of its own, although it is in no step.
  bool gathers_outside_step_ = false;

 private:
  struct Step {
    HelperCall call;
    train::IdleCheck idle_check;
    bool queued = false;
    train::StepPass pass;
    train::ChunkMap chunks;
    /// For each round that has begun its backward passes, the parameters that none has used.
    std::map<int, std::vector<bool>> unused;
    std::optional<std::chrono::nanoseconds> start;  ///< When the first reduction started.
    std::int64_t bytes = 0;                         ///< The size of all reductions so far.
    /// The uses in this object's earlier steps within the same outer step.
    BufferPool::Allocation saved_uses;

    /// The steps of other objects, from whose callbacks this one was started.
    std::vector<std::shared_ptr<GradientSync>> outer;
    /// The number of steps that have been started from this one's callbacks, and still run.
    int inner_steps = 0;
    /// The objects with smaller groups that have run within this step, and wait for its count.
    std::vector<std::shared_ptr<GradientSync>> unfinished;
    /// The objects with larger groups that have run within this step, and their samples.
    std::map<const GradientSync*, BufferPool::Allocation> larger_counts;
  };

  /// What require_same_count() needs to know of the last step.
  struct LastStep {
    /// It is empty if the step took its count from another, or gave it to another.
    std::optional<Tensor> samples;
    CallSite site;
    train::TokenExchanges exchanges;
    /// The objects with one of whose steps this one has been compared.
    std::set<const GradientSync*> compared;
  };

  /// Makes a load into `state` refuse master weights that would overflow in their 16-bit copies.
  void limit_masters(train::State& state) const;
  void require_known_names(std::span<const train::ChunkNames> chunks) const;
  /// At the first step in a pipeline, compares the stages' micro-batches and finds tied weights.
  void join_stages(const std::optional<ProcessGroup>& stages);
  void run_pass(const train::StepPass& pass, const Work& work);
  /// Divides the sums of both parts, and tells the optimizers which gradients are used.
  void finish_gradients(const Tensor& samples, const HelperCall& call);

  // The phases of a step, in their order. Each works on one part.
  void open_step(const train::StepPlan& plan, const CallSite& site);
  void require_capturable() const;
  void begin_counts();
  /// With `counts_empty`, a micro-batch without samples uses its parameters too.
  void count_pass(const Tensor& samples, bool counts_empty);
  /// Sums the counts over the members.
  void sum_counts();
  /// Waits for the sums over the members, and adds those of the other stages' tied weights.
  void finish_sums();
  void divide_gradients(const Tensor& samples, const HelperCall& call);
  void report_step();
  void close_step() noexcept;

  // added_experts.cpp
  /// Returns this object, and then the experts' if there are any.
  std::vector<GradientSync*> parts();
  void require_experts_fit(const GradientSync& experts, const HelperCall& call) const;

  // model_calls.cpp
  /// Returns whether a call that is made now comes from an object of data parallelism on this rank.
  bool is_library_call() const;

  // nested_steps.cpp
  static std::vector<std::shared_ptr<GradientSync>> all_on_rank(const ProcessGroup& any);
  void enter_outer_steps();
  /// Returns whether this object could hold experts of the model that `dense` trains.
  bool may_serve(const GradientSync& dense) const;
  /// Returns the largest running step that this one may serve, or null.
  GradientSync* larger_outer_step() const;
  /// Returns whether the gradients wait for the count of a larger outer step.
  bool is_unfinished() const;
  /// These two keep the sums and uses of earlier steps within the same outer step, and add them
  /// again.
  void save_unfinished_sums();
  void add_unfinished_sums();
  /// Finishes the gradients of this step and of those within it, or leaves that to an outer step.
  void finish_with_other_steps();
  /// Adds this step's samples to what `outer`, which has a smaller group, keeps for this object.
  void give_count_to(GradientSync& outer) const;
  /// Sets this step's samples to the largest count that it was given.
  void take_larger_count();
  void require_same_count(GradientSync& other);

  train::AssignmentOptions options_;
  train::MicroBatchAssignment assignment_;
  train::MemberSet members_;
  bool separate_model_;
  std::string algorithm_;
  std::string counts_name_;
  std::vector<train::ModelParameter> model_;
  std::map<std::string, std::size_t, std::less<>> indices_;  // Of the trained ones in `model_`.
  std::vector<bool> unused_;                                 // For the current pass only.
  train::Parameters all_parameters_;
  std::shared_ptr<GradientSync> experts_;
  std::weak_ptr<const GradientSync> dense_;  // The object whose `experts_` this is.
  Tensor steps_ = Tensor::zeros({}, DType::Int64);
  BufferPool scratch_;
  std::optional<Step> step_;
  std::optional<train::TiedWeights> tied_;
  train::ReplicaWatch replica_watch_;
  std::shared_ptr<GradientStatusTable> statuses_ = GradientStatusTable::of_this_thread();
  // The counts keep their memory, since a CUDA graph may use it.
  std::optional<train::StepCounts> host_counts_;
  std::optional<train::StepCounts> queued_counts_;
  const train::StepCounts* counts_ = nullptr;  // Those of the current or the last step.
  bool was_listed_ = false;
  bool has_queued_ = false;

  std::vector<Tensor> saved_sums_;
  train::TokenExchanges exchanges_;  // Since the last step.
  LastStep last_step_;
  bool has_stepped_ = false;
};

}  // namespace rankwise::detail
