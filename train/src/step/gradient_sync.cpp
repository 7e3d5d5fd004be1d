// Implements GradientSync. One allreduce at the end of each step sums the samples and the uses of
// each parameter. It runs on the host, unless the step is queued.

#include "step/gradient_sync.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "parameters/trainable.hpp"
#include "rankwise/detail/group/exact_reductions.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/scope_exit.hpp"
#include "rankwise/detail/text.hpp"
#include "util/capture.hpp"
#include "util/queued_launches.hpp"

namespace rankwise::detail {
namespace {

using train::AssignmentOptions;
using train::State;
using train::StepPass;

/// Returns the name of the tensor of counts. The name spells out the options, and a collective
/// compares its tensors' names. So members with different options get a MismatchError instead of a
/// wrong mean.
std::string counts_name(const AssignmentOptions& options) {
  return fmt::format(
      "samples in {} micro-batches{}{}", options.total_micro_batches(),
      options.tree_order ? " in tree order" : "",
      options.context_size > 1 ? fmt::format(" in contexts of {}", options.context_size) : "");
}

}  // namespace

GradientSync::GradientSync(const ProcessGroup& group, const AssignmentOptions& options,
                           bool separate_model, std::string algorithm)
    : group_(options.tree_order ? exact_reductions(group) : group),
      options_(options),
      assignment_(assign_micro_batches(options, group.rank())),
      members_(group),
      separate_model_(separate_model),
      algorithm_(std::move(algorithm)),
      counts_name_(counts_name(options) + (separate_model ? " of a separate model" : "")) {}

Tensor GradientSync::run(const train::StepPlan& plan, const Work& work, CallSite site) {
  const HelperCall call(train::step_name(plan.queued), group_, std::move(site));
  if (is_experts())
    call.refuse("after add_experts, the dense object's steps are the experts' too; run only those");
  if (step_) call.refuse("it was called from its own callback");
  const std::vector<GradientSync*> all = parts();
  const train::StepScope scope(group_, plan.queued, !has_queued_);
  const ScopeExit release([&] {
    for (GradientSync* part : all) part->close_step();
  });
  if (experts_) experts_->steps_.copy_from(steps_);
  for (GradientSync* part : all) part->open_step(plan, call.site);
  require_known_names(plan.chunks);
  enter_outer_steps();
  join_stages(plan.stages);

  const bool continues = is_unfinished();
  for (GradientSync* part : all) {
    if (continues) part->save_unfinished_sums();
    part->step_->chunks = train::ChunkMap(plan.chunks, part->model_, call);
    part->begin_counts();
    part->begin_step(plan);
  }
  for (const StepPass& pass : plan.passes) run_pass(pass, work);
  if (experts_ && plan.queued) counts_->invalidate_if(experts_->invalid_, call.site);
  for (GradientSync* part : all) part->sum_counts();
  step_->idle_check.finish();
  for (GradientSync* part : all) {
    part->finish_sums();
    if (continues) part->add_unfinished_sums();
  }
  finish_with_other_steps();
  for (GradientSync* part : all) part->report_step();
  return counts_->samples();
}

void GradientSync::open_step(const train::StepPlan& plan, const CallSite& site) {
  const HelperCall call(train::step_name(plan.queued), group_, site);
  step_ = {call, train::IdleCheck(call, options_, members_), plan.queued};
  if (train::is_capturing(gradient_device_) || train::is_capturing(group_.device()))
    require_capturable();
  for (const train::Parameter& parameter : parameters_)
    check_local_write(parameter.gradient, step_name(), site);
}

void GradientSync::close_step() noexcept {
  if (!step_) return;
  release_step();
  for (const std::shared_ptr<GradientSync>& outer : step_->outer) --outer->step_->inner_steps;
  step_.reset();
}

void GradientSync::require_capturable() const {
  const HelperCall& call = step_->call;
  if (!queued())
    call.refuse(
        "it counts on the host, so a CUDA graph cannot hold it; call queue_gradients instead");
  if (!is_gpu(gradient_device_))
    call.refuse("a CUDA graph cannot hold it, because not all its gradients are on the GPU");
  if (!has_queued_)
    call.refuse("its first step waits for the other ranks, so queue one step before the capture");
}

void GradientSync::require_known_names(std::span<const train::ChunkNames> chunks) const {
  const auto is_trained = [&](const std::string& name) {
    return indices_.contains(name) || (experts_ && experts_->indices_.contains(name));
  };
  const auto is_in = [](const std::string& name, const GradientSync* part) {
    return part != nullptr &&
           std::ranges::count(part->model_, name, &train::ModelParameter::name) > 0;
  };
  for (std::size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    for (const std::string& name : chunks[chunk].forward_gradients) {
      if (is_trained(name)) continue;
      step_->call.refuse(fmt::format(
          "forward_gradients({}): no parameter with a gradient has this name", quote(name)));
    }
    if (chunks.size() == 1) return;
    for (const std::string& name : chunks[chunk].parameters) {
      if (is_trained(name) || is_in(name, this) || is_in(name, experts_.get())) continue;
      step_->call.refuse(fmt::format("chunk {} lists {}, but this member has no such parameter",
                                     chunk, quote(name)));
    }
  }
}

void GradientSync::begin_counts() {
  std::optional<train::StepCounts>& counts = queued() ? queued_counts_ : host_counts_;
  if (!counts) counts.emplace(model_.size(), counts_device(queued()), site());
  counts_ = &*counts;
  counts_->clear(site());
}

void GradientSync::run_pass(const StepPass& pass, const Work& work) {
  const std::vector<GradientSync*> all = parts();
  for (GradientSync* part : all) {
    part->step_->pass = pass;
    part->unused_.assign(part->model_.size(), false);
  }
  if (idle()) step_->idle_check.report_idle();
  for (GradientSync* part : all) part->begin_pass();
  Tensor samples;
  {
    const ScopedValue in_model(*in_model_, !idle());
    samples = work(pass);
  }
  const bool counts = pass.backward && !idle();
  // A number on the GPU comes from a pipeline, whose last stage has checked it.
  if (counts && !is_gpu(samples.device()) && train::read_samples(samples, site()) < 0) {
    step_->call.refuse(
        fmt::format("a micro-batch cannot have {} samples", train::read_samples(samples, site())));
  }
  for (GradientSync* part : all) part->catch_up_with_pass();
  for (GradientSync* part : all) part->end_pass();
  if (!counts) return;
  // Under context parallelism, and for experts, a member without samples of its own still gets a
  // gradient from the other members' samples, so its uses count.
  count_pass(samples, options_.context_size > 1 || !step_->larger_counts.empty() ||
                          larger_outer_step() != nullptr);
  if (experts_) experts_->count_pass(Tensor::zeros({}, DType::Int64), true);
}

void GradientSync::count_pass(const Tensor& samples, bool counts_empty) {
  const auto round = step_->unused.try_emplace(pass().round, model_.size(), true).first;
  for (std::size_t i = 0; i < model_.size(); ++i) {
    if (!unused_[i] && chunks().users_of(i).has(pass().chunk)) round->second[i] = false;
  }
  if (pass().chunk > 0) return;
  counts_->add(samples, round->second, counts_empty, queued() ? invalid_ : Tensor(), site());
  step_->unused.erase(round);
}

void GradientSync::sum_counts() {
  if (!queued())
    return step_->call.group.allreduce(counts_->all().named(counts_name_), ReduceOp::Sum, site());
  group_.iallreduce(counts_->all().named(counts_name_ + ", queued"), ReduceOp::Sum, site())
      .wait(Stream::current(counts_->device()), site());
}

void GradientSync::finish_sums() {
  end_step();
  if (!tied_) return;
  tied_->add_sums(sums_, site());
  tied_->add_uses(counts_->uses(), !queued(), site());
}

void GradientSync::join_stages(const std::optional<ProcessGroup>& stages) {
  if (!stages || stages->size() == 1) {
    for (GradientSync* part : parts()) part->tied_.reset();
    return;
  }
  if (tied_ && global_ranks(tied_->stages()) == global_ranks(*stages)) return;
  const HelperCall call(step_name(), *stages, site());
  require_same_text(
      call, fmt::format("{}{}", assignment_.micro_batches, experts_ ? " with experts" : ""),
      "the list of micro-batches",
      "a pipeline's stages need the same rank among their replicas, and the same options. If one "
      "calls add_experts, all must");
  if (experts_)
    experts_->tied_ = train::TiedWeights(*stages, experts_->model_, experts_->parameters_, call);
  tied_ = train::TiedWeights(*stages, model_, parameters_, call);
}

void GradientSync::finish_gradients(const Tensor& samples, const HelperCall& call) {
  for (GradientSync* part : parts()) part->divide_gradients(samples, call);
}

void GradientSync::divide_gradients(const Tensor& samples, const HelperCall& call) {
  for (const train::Parameter& parameter : parameters_)
    check_local_write(parameter.gradient, call.name, call.site);
  counts_->finish(samples, call.site);
  divide_sums(counts_->samples(), call.site);
  const bool on_gpu = is_gpu(counts_->device());
  const Tensor uses = counts_->uses();
  for (std::size_t i = 0; i < model_.size(); ++i) {
    if (const std::shared_ptr<bool>& used = model_[i].used)
      *used = on_gpu || uses.values<std::int64_t>()[i] > 0;
  }
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (train::is_frozen(parameters_[i])) continue;
    GradientStatus status;
    if (tied_) status.tied = tied_->note_gradient(i, call.site);
    if (on_gpu) status.uses = counts_->uses_of(indices_.at(parameters_[i].name));
    statuses_->set(parameters_[i], status);
  }
}

void GradientSync::report_step() {
  const Device* captured_on = train::is_capturing(gradient_device_) ? &gradient_device_ : nullptr;
  replica_watch_.after_reduction(captured_on, site());
  if (tied_) tied_->watch().after_reduction(captured_on, site());
  has_queued_ |= queued();
  const std::chrono::nanoseconds end = group_.now();
  const std::chrono::nanoseconds start = step_->start.value_or(end);
  step_->call.report_sync({.name = "gradient sync",
                           .time = start,
                           .duration = end - start,
                           .step = steps_.values<std::int64_t>().front()++,
                           .bytes = step_->bytes,
                           .algorithm = algorithm_});
}

void GradientSync::unused(std::string_view name) { set_unused(index_in_backward("unused", name)); }

State GradientSync::state() const {
  State state = State().add(all_parameters_).add("replicas/steps", steps_);
  limit_masters(state);
  if (experts_) experts_->limit_masters(state);
  return state;
}

void GradientSync::limit_masters(State& state) const {
  for (const train::Parameter& parameter : parameters_) {
    if (train::is_frozen(parameter)) continue;
    const DType declared = model_[indices_.at(parameter.name)].dtype;
    if (declared != parameter.value.dtype()) limit_to(state, parameter.name, declared);
  }
}

std::size_t GradientSync::register_parameter(train::ModelParameter parameter) {
  if (parameter.used) indices_[parameter.name] = model_.size();
  model_.push_back(std::move(parameter));
  return model_.size() - 1;
}

void GradientSync::publish_parameters(const std::optional<ProcessGroup>& replicas) {
  all_parameters_ = parameters_;
  if (!replicas) return;
  for (const train::Parameter& parameter : parameters_) replica_watch_.add(*replicas, 0, parameter);
}

std::size_t GradientSync::index_in_backward(std::string_view function,
                                            std::string_view name) const {
  if (!step_ || !pass().backward) {
    throw UsageError(fmt::format("{}({}): call it from within compute_gradients' backward pass",
                                 function, quote(name)));
  }
  const auto found = indices_.find(name);
  if (found != indices_.end()) return found->second;
  throw UsageError(
      fmt::format("{}({}): no parameter with a gradient has this name", function, quote(name)));
}

void GradientSync::record_reduction(const Tensor& gradients) {
  if (!step_->start) step_->start = group_.now();
  step_->bytes += static_cast<std::int64_t>(gradients.bytes());
}

}  // namespace rankwise::detail
