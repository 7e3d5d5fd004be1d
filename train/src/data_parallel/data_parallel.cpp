// Implements DataParallel with one allreduce for each bucket of gradients. In a step, a member
// sends about twice the size of the gradients.

#include "rankwise/train/data_parallel.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>

#include "data_parallel/buckets.hpp"
#include "data_parallel/model_gradients.hpp"
#include "data_parallel/ready_check.hpp"
#include "drift/weight_check.hpp"
#include "optimizers/scaling.hpp"
#include "optimizers/updates.hpp"
#include "parameters/trainable.hpp"
#include "rankwise/batch.hpp"
#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/scope_exit.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "step/accumulator.hpp"
#include "step/gradient_compression.hpp"
#include "step/gradient_sync.hpp"
#include "util/capture.hpp"
#include "util/elementwise.hpp"
#include "util/queued_launches.hpp"

namespace rankwise::train {
namespace {

/// Returns the device of all gradients, or the host if they are on several.
Device common_device(const Parameters& trained, const Device& without_any) {
  if (trained.empty()) return without_any;
  const Device first = trained.front().gradient.device();
  const auto is_there = [&](const Parameter& other) { return other.gradient.device() == first; };
  return std::ranges::all_of(trained, is_there) ? first : Device::cpu();
}

/// Returns the parameter as the optimizer sees it, if `sum` is its float32 gradient.
Parameter with_master(const Parameter& parameter, const Tensor& sum, const CallSite& site) {
  Parameter master = parameter;
  master.gradient = sum.named("");
  if (parameter.value.dtype() == sum.dtype()) return master;
  master.working_value = parameter.value;
  master.value = detail::zeros_like(sum, site);
  return master;
}

/// Accumulates the gradients in buckets, and allreduces each bucket once the member's last
/// micro-batch has filled it. With one member and one micro-batch there is nothing to add, so each
/// gradient is a bucket by itself, in the model's own memory.
class BucketSync : public detail::GradientSync {
 public:
  BucketSync(const ProcessGroup& group, const Parameters& parameters, DataParallelOptions options,
             const CallSite& at)
      : GradientSync(group,
                     {.members = group.size(),
                      .micro_batches = options.micro_batches,
                      .tree_order = options.tree_order,
                      .context_size = options.context_size,
                      .elastic = detail::elastic_member_of(group) != nullptr},
                     options.separate_model, "allreduce"),
        terms_(static_cast<int>(assignment().micro_batches.size())),
        tree_order_(options.tree_order),
        check_every_(options.check_every),
        checks_masters_(options.master_weights),
        checks_ready_(detail::is_simulated(group)) {
    require_gradient_dtype(options.gradient_dtype, options.tree_order);
    if (check_every_ < 0) throw UsageError(fmt::format("check_every is {}, below 0", check_every_));
    const Parameters trained = trainable(parameters);
    gradient_device_ = common_device(trained, group.device());
    const detail::CollectiveMemory memory(group_, detail::is_gpu(gradient_device_), at);
    compression_ = {options.gradient_dtype, group, std::int64_t{assignment().rounds} * group.size(),
                    memory};
    buckets_ = group.size() == 1 && terms_ == 1
                   ? buckets_in_place(trained, options.master_weights, at)
                   : pack_buckets(trained, options.bucket_bytes, memory, at);
    std::map<std::string_view, Tensor> sums;
    for (std::size_t b = 0; b < buckets_.size(); ++b) {
      for (std::size_t i = 0; i < buckets_[b].views.size(); ++i) {
        const Parameter& parameter = trained[buckets_[b].parameters[i]];
        const Tensor& sum = sums[parameter.name] = buckets_[b].views[i];
        register_parameter(model_parameter(parameter));
        model_gradients_.add(parameter.name, parameter.gradient,
                             detail::same_memory(sum, parameter.gradient));
        gradients_.push_back({parameter.name, b, Accumulator(sum, terms_, tree_order_, at)});
      }
    }
    for (const Parameter& parameter : parameters) {
      if (is_frozen(parameter)) register_parameter(model_parameter(parameter));
      const Tensor& sum = sums_.emplace_back(sums[parameter.name]);
      const bool is_narrow = !is_frozen(parameter) && parameter.gradient.dtype() != sum.dtype();
      parameters_.push_back(options.master_weights && is_narrow ? with_master(parameter, sum, at)
                                                                : parameter);
    }
    publish_parameters(group);
  }

  void ready(std::string_view name, const CallSite& at) {
    const std::size_t index = index_in_backward("ready", name);
    const auto refuse = [&](std::string_view reason) {
      throw UsageError(fmt::format("ready({}): {}", detail::quote(name), reason));
    };
    if (!chunks().users_of(index).has(pass().chunk))
      refuse(fmt::format("chunk {} does not list it among its parameters", pass().chunk));
    if (!is_finished_by_pass(index)) return;
    Gradient& gradient = gradients_[index];
    if (gradient.accumulated) refuse("it was ready already in this micro-batch");
    const detail::ScopedValue in_model(*in_model_, false);
    accumulate(index, "ready", at);
    if (checks_ready_) gradient.ready = {at, gradient_hash(model_gradients_[index], at)};
  }

 private:
  struct Gradient {
    std::string name;
    std::size_t bucket;
    Accumulator accumulator;
    bool accumulated = false;  // Whether the current pass has added it to the bucket.
    // On the simulator, the line of this pass's ready(), and the hash of the gradient then.
    std::optional<std::pair<CallSite, std::uint64_t>> ready;
  };

  /// A bucket's state within one step. The handle is declared last, so that it is destroyed first.
  struct Reduction {
    std::size_t pending = 0;  // The gradients that still lack the member's last micro-batch.
    int chunk = std::numeric_limits<int>::max();  // The chunk that finishes the last of them.
    BufferPool::Allocation sent;
    CommHandle call;
  };

  static ModelParameter model_parameter(const Parameter& parameter) {
    return {parameter.name, parameter.value.dtype(), piece_of(parameter.value, parameter.part),
            is_frozen(parameter) ? nullptr : parameter.used};
  }

  bool is_finished_by_pass(std::size_t index) {
    return chunks().users_of(index).lowest() == pass().chunk;
  }

  void after_new_assignment(const CallSite& at) override {
    terms_ = static_cast<int>(assignment().micro_batches.size());
    for (Gradient& gradient : gradients_)
      gradient.accumulator = Accumulator(gradient.accumulator.sum(), terms_, tree_order_, at);
  }

  void begin_step(const StepPlan& plan) override {
    // A program that loads its model too late does so before the first step.
    if (checks_masters_) require_rounded_masters(step_call(), parameters_);
    checks_masters_ = false;
    if (check_every_ > 0 && (steps() + 1) % check_every_ == 0 && !is_capturing(gradient_device_))
      require_same_weights(step_call(), parameters_);
    const bool runs_ahead = queued() && plan.stages && host_runs_ahead(group_, gradient_device_);
    if (runs_ahead) invalid_ = model_gradients_.prepare_checks(gradient_device_, site());
    model_gradients_.begin_step({&step_call(), &chunks(), queued(), runs_ahead && has_queued()});
    launches_at_once_ = queued();
    // The two parts' collectives need one order on all members, whatever each has called ready.
    holds_buckets_ = has_two_parts();
    reductions_.resize(buckets_.size());
    for (std::size_t i = 0; i < gradients_.size(); ++i) {
      Reduction& reduction = reductions_[gradients_[i].bucket];
      reduction.pending += terms_ > 0 ? 1 : 0;
      reduction.chunk = std::min(reduction.chunk, chunks().users_of(i).lowest());
    }
    // A member without micro-batches contributes negative zeros, and can start at once.
    if (terms_ > 0) return;
    for (const Bucket& bucket : buckets_)
      for_each_element(MinusZero(), "fill with -0", bucket.flat, site());
    if (!holds_buckets_) start_buckets(0);
  }

  void begin_pass() override {
    if (idle()) return;
    model_gradients_.begin_pass(pass());
    for (Gradient& gradient : gradients_) {
      gradient.accumulated = false;
      gradient.ready.reset();
    }
  }

  void end_pass() override {
    if (!pass().backward) return;
    for (std::size_t i = 0; i < gradients_.size() && !idle(); ++i) {
      if (gradients_[i].ready) require_unchanged(i);
      if (!gradients_[i].accumulated && is_finished_by_pass(i)) accumulate(i, step_name(), site());
    }
    if (pass().round == terms_ - 1 && pass().chunk == 0) model_gradients_.end_passes();
    if (pass().round == (has_two_parts() ? assignment().rounds : terms_) - 1)
      start_buckets(pass().chunk);
  }

  void end_step() override {
    for (std::size_t b = 0; b < buckets_.size(); ++b) {
      reductions_[b].call.wait(Stream::current(buckets_[b].flat.device()), site());
      compression_.decompress(reductions_[b].sent.tensor, buckets_[b].flat, site());
    }
    model_gradients_.end_step();
  }

  void release_step() noexcept override {
    reductions_.clear();
    started_ = 0;
    model_gradients_.release();
  }

  void divide_sums(const Tensor& samples, const CallSite& at) override {
    std::vector<Tensor> in_place;
    std::vector<Tensor> sums;
    std::vector<Tensor> means;
    std::vector<std::size_t> narrow;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      const Tensor& gradient = parameters_[i].gradient;
      if (is_frozen(parameters_[i])) continue;
      if (gradient.dtype() == sums_[i].dtype() && !detail::same_memory(sums_[i], gradient)) {
        sums.push_back(sums_[i]);
        means.push_back(gradient);
        continue;
      }
      in_place.push_back(sums_[i]);
      if (gradient.dtype() != sums_[i].dtype()) narrow.push_back(i);
    }
    divide_into(sums, means, samples, at);
    divide_by_samples(in_place, samples, at);
    for (const std::size_t i : narrow) convert(sums_[i], parameters_[i].gradient, at);
  }

  // Members that run different experts, or different numbers of micro-batches, finish a bucket at
  // different places among the model's collectives. They would then disagree about the calls'
  // order.
  void before_model_collective(const ModelGroup& group, const Operation& call) override {
    holds_buckets_ |= call.kind == CallKind::AllToAll || !group.busier.empty();
    // A member that blocked in an allreduce could not tell the busier ones that it is idle.
    if (!group.busier.empty()) launches_at_once_ = false;
  }

  void accumulate(std::size_t index, std::string_view what, const CallSite& at) {
    Gradient& gradient = gradients_[index];
    const Tensor& sum = gradient.accumulator.sum();
    BufferPool::Allocation term{model_gradients_[index]};
    detail::check_local_read(term.tensor, what, at);
    if (terms_ > 1 && term.tensor.dtype() != sum.dtype()) {
      term = widened_.acquire(sum.shape(), sum.dtype(), sum.device(), at);
      convert(model_gradients_[index], term.tensor, at);
    }
    gradient.accumulator.add(term.tensor, pass().round, at);
    gradient.accumulated = true;
    if (pass().round < terms_ - 1) return;
    --reductions_[gradient.bucket].pending;
    if (!holds_buckets_) start_buckets(pass().chunk);
  }

  void require_unchanged(std::size_t index) const {
    const auto& [at, fingerprint] = *gradients_[index].ready;
    detail::check_local_read(model_gradients_[index], step_name(), site());
    if (gradient_hash(model_gradients_[index], site()) == fingerprint) return;
    const int rank = group_.global_rank(group_.rank());
    throw RaceError(
        fmt::format("rank {} changed the gradient of {} after its ready() at {}, so the change "
                    "would be lost\nhint: call ready() after the gradient's last write",
                    rank, detail::quote(gradients_[index].name), detail::location_of(at)),
        {rank});
  }

  /// Starts the allreduces of the complete buckets that no chunk below `chunk` adds to. It keeps to
  /// the order of the buckets, because members may finish their gradients in different orders.
  void start_buckets(int chunk) {
    for (; started_ < buckets_.size(); ++started_) {
      Reduction& reduction = reductions_[started_];
      if (reduction.pending > 0 || reduction.chunk < chunk) return;
      reduction.sent = compression_.compress(buckets_[started_].flat, site());
      record_reduction(reduction.sent.tensor);
      if (group_.size() == 1) continue;
      reduction.call = group_.iallreduce(reduction.sent.tensor, ReduceOp::Sum, site());
      if (launches_at_once_)
        reduction.call = launch_if_queued(group_, std::move(reduction.call), site());
    }
  }

  int terms_;  // The number of this member's micro-batches.
  bool tree_order_;
  int check_every_;
  bool checks_masters_;
  bool checks_ready_;
  std::vector<Bucket> buckets_;
  // These two are indexed as register_parameter() numbers the trained parameters.
  ModelGradients model_gradients_;
  std::vector<Gradient> gradients_;
  BufferPool widened_;  // Holds one 16-bit gradient at a time, in the dtype of its sum.
  GradientCompression compression_;

  bool launches_at_once_ = false;
  bool holds_buckets_ = false;  // Whether the allreduces wait for the end of a pass.
  std::vector<Reduction> reductions_;
  std::size_t started_ = 0;  // The number of buckets whose allreduce has started.
};

}  // namespace

DataParallel::DataParallel(const ProcessGroup& group, const Parameters& parameters,
                           DataParallelOptions options, CallSite site)
    : Replicas(std::make_shared<BucketSync>(group, parameters, options, site)) {
  Batch broadcasts(group);
  for (const Parameter& parameter : parameters) {
    // The name tells which part the member holds and whether it is frozen, so that members that
    // differ in these get a MismatchError. They would otherwise add unrelated gradients.
    const std::string name = parameter.name +
                             position_text(with_defaults(parameter.part, parameter.value.shape())) +
                             (is_frozen(parameter) ? " (frozen)" : "");
    broadcasts.broadcast(parameter.value.named(name), 0, site);
  }
  broadcasts.submit().wait(site);
  // Of a master and its working value, the one that was not broadcast follows the other.
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& own = sync().parameters()[i];
    if (has_working_value(parameters[i])) {
      convert(own.value, own.working_value, site);
    } else if (has_working_value(own)) {
      convert(own.working_value, own.value, site);
    }
  }
}

void DataParallel::ready(std::string_view name, CallSite site) {
  static_cast<BucketSync&>(sync()).ready(name, site);
}

}  // namespace rankwise::train
