// Implements DataParallel with one allreduce for each bucket of gradients. In a step, a member
// sends about twice the size of the gradients.

#include "rankwise/train/data_parallel.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "data_parallel/accumulator.hpp"
#include "data_parallel/buckets.hpp"
#include "data_parallel/forward_gradients.hpp"
#include "data_parallel/gradient_sync.hpp"
#include "data_parallel/ready_check.hpp"
#include "data_parallel/write_check.hpp"
#include "optimizers/scaling.hpp"
#include "optimizers/updates.hpp"
#include "parameters/trainable.hpp"
#include "rankwise/batch.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/group/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "util/capture.hpp"
#include "util/elementwise.hpp"
#include "util/queued_launches.hpp"
#include "util/scope_exit.hpp"

namespace rankwise::train {
namespace {

/// Returns the device of all gradients, or the host if they are on several.
Device common_device(const Parameters& trained, const Device& without_any) {
  if (trained.empty()) return without_any;
  const Device first = trained.front().gradient.device();
  const auto is_there = [&](const Parameter& other) { return other.gradient.device() == first; };
  return std::ranges::all_of(trained, is_there) ? first : Device::cpu();
}

/// Accumulates the gradients in buckets, and allreduces each bucket once the member's last
/// micro-batch has filled it. With one member and one micro-batch there is nothing to add, so each
/// gradient is a bucket by itself, in the model's own memory.
class BucketSync : public detail::GradientSync {
 public:
  BucketSync(const ProcessGroup& group, const Parameters& parameters, DataParallelOptions options,
             const CallSite& at)
      : GradientSync(
            group, {group.size(), options.micro_batches, options.tree_order, options.context_size},
            options.separate_model, "allreduce"),
        terms_(static_cast<int>(assignment().micro_batches.size())),
        checks_ready_(detail::is_simulated(group)) {
    parameters_ = parameters;
    const Parameters trained = trainable(parameters);
    gradient_device_ = common_device(trained, group.device());
    const detail::CollectiveMemory memory(group_, detail::is_gpu(gradient_device_), at);
    buckets_ = group.size() == 1 && terms_ == 1
                   ? buckets_in_place(trained)
                   : pack_buckets(trained, options.bucket_bytes, memory, at);
    std::map<std::string_view, Tensor> sums;
    for (std::size_t b = 0; b < buckets_.size(); ++b) {
      for (std::size_t i = 0; i < buckets_[b].views.size(); ++i) {
        const Parameter& parameter = trained[buckets_[b].parameters[i]];
        register_parameter(model_parameter(parameter));
        sums[parameter.name] = buckets_[b].views[i];
        tensors_.push_back(parameter.gradient);
        gradients_.push_back({parameter.name, b,
                              Accumulator(buckets_[b].views[i], parameter.gradient.dtype(), terms_,
                                          options.tree_order, at)});
      }
    }
    for (const Parameter& parameter : parameters) {
      if (is_frozen(parameter)) register_parameter(model_parameter(parameter));
      sums_.push_back(sums[parameter.name]);
    }
    watch_replicas(group);
  }

  void ready(std::string_view name, const CallSite& at) {
    const std::size_t index = index_in_backward("ready", name);
    Gradient& gradient = gradients_[index];
    if (gradient.accumulated) {
      throw UsageError(
          fmt::format("ready({}): it was ready already in this micro-batch", detail::quote(name)));
    }
    const ScopedValue in_model(in_model_, false);
    accumulate(index, "ready", at);
    if (checks_ready_) gradient.ready = {at, gradient_hash(tensors_[index], at)};
  }

 private:
  struct Gradient {
    std::string name;
    std::size_t bucket;
    Accumulator accumulator;
    bool accumulated = false;  // Whether the current micro-batch has been added to the bucket.
    // On the simulator, the line of this micro-batch's ready(), and the hash of the gradient then.
    std::optional<std::pair<CallSite, std::uint64_t>> ready;
  };

  static ModelParameter model_parameter(const Parameter& parameter) {
    return {parameter.name, parameter.value.dtype(), piece_of(parameter.value, parameter.part),
            is_frozen(parameter) ? nullptr : parameter.used};
  }

  void begin_step(const StepPlan& plan) override {
    declared_.assign(gradients_.size(), false);
    for (const std::string& name : plan.forward_gradients)
      declared_[index_of("forward_gradients", name)] = true;
    begin_write_check(plan);
    launches_at_once_ = queued();
    pending_.assign(buckets_.size(), 0);
    last_pass_.reset();
    holds_buckets_ = false;
    // A member without micro-batches contributes negative zeros, and starts its allreduces at once.
    if (terms_ > 0) return;
    for (const Bucket& bucket : buckets_)
      for_each_element(MinusZero(), "fill with -0", bucket.flat, site());
    start_ready_buckets();
  }

  void begin_write_check(const StepPlan& plan) {
    if (!write_check_ && queued() && plan.stages && host_runs_ahead(group_, gradient_device_))
      invalid_ = write_check_.emplace(gradient_device_, site()).flag();
    if (!write_check_ || is_capturing(gradient_device_) || !write_check_->take_report(site()))
      return;
    refuse(
        "in an earlier step, `forward` or `loss` wrote a gradient that is not among the stage's "
        "forward_gradients, so the optimizers have skipped that step and all queued steps since\n"
        "hint: the simulator names the gradient if the config's device is \"cpu\"");
  }

  /// Sets the gradients to zero, or to what the forward pass of this round has left in them.
  void begin_pass() override {
    if (idle()) return;
    const std::optional<StepPass> last = std::exchange(last_pass_, pass());
    const bool after_forward = last && !last->backward;
    if (!after_forward || last->round != pass().round) {
      for (const Tensor& tensor : tensors_) detail::check_local_write(tensor, step_name(), site());
      if (after_forward) {
        forward_gradients_.save(last->round, tensors_, written_by_forward(), site());
      } else {
        for (const Tensor& tensor : tensors_) detail::clear(tensor, site());
      }
      forward_gradients_.restore(pass().round, tensors_, site());
    }
    if (!pass().backward) return;
    for (Gradient& gradient : gradients_) {
      gradient.accumulated = false;
      gradient.ready.reset();
      ++pending_[gradient.bucket];
    }
  }

  /// A queued step takes the stage's word, and checks it. Where the host runs ahead, the GPU does
  /// that in all steps but the first. Without values, the stage's word is all there is.
  std::vector<bool> written_by_forward() {
    if (queued() && has_queued() && write_check_) {
      std::vector<Tensor> undeclared;
      for (std::size_t i = 0; i < tensors_.size(); ++i) {
        if (!declared_[i]) undeclared.push_back(tensors_[i]);
      }
      write_check_->expect_zeros(undeclared, site());
      return declared_;
    }
    std::vector<bool> written = forward_gradients_.find_written(tensors_, site());
    if (!queued()) {
      for (std::size_t i = 0; i < written.size(); ++i) {
        const Device device = tensors_[i].device();
        if (detail::is_gpu(device) && !detail::has_values(device)) written[i] = declared_[i];
      }
      return written;
    }
    for (std::size_t i = 0; i < written.size(); ++i) {
      if (!written[i] || declared_[i]) continue;
      refuse(
          fmt::format("`forward` or `loss` wrote the gradient of {}; add that name to the "
                      "stage's forward_gradients",
                      detail::quote(gradients_[i].name)));
    }
    return declared_;
  }

  void end_pass() override {
    if (!pass().backward || idle()) return;
    for (std::size_t i = 0; i < gradients_.size(); ++i) {
      if (gradients_[i].ready) require_unchanged(i);
      if (!gradients_[i].accumulated) accumulate(i, step_name(), site());
    }
    if (pass().round == terms_ - 1) start_ready_buckets();
  }

  void end_step() override {
    for (std::size_t b = 0; b < buckets_.size(); ++b)
      reductions_[b].wait(Stream::current(buckets_[b].flat.device()), site());
    if (write_check_ && !is_capturing(gradient_device_)) write_check_->report(site());
  }

  void release_step() noexcept override {
    reductions_.clear();
    forward_gradients_.clear();
  }

  void divide_sums(const Tensor& samples, const CallSite& at) override {
    std::vector<Tensor> sums;
    sums.reserve(buckets_.size());
    for (const Bucket& bucket : buckets_) sums.push_back(bucket.flat);
    divide_by_samples(sums, samples, at);
    for (std::size_t i = 0; i < gradients_.size(); ++i) {
      const Tensor& mean = gradients_[i].accumulator.sum();
      if (!detail::same_memory(mean, tensors_[i])) convert(mean, tensors_[i], at);
    }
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
    detail::check_local_read(tensors_[index], what, at);
    gradient.accumulator.add(tensors_[index], pass().round, at);
    gradient.accumulated = true;
    --pending_[gradient.bucket];
    if (pass().round == terms_ - 1 && !holds_buckets_) start_ready_buckets();
  }

  void require_unchanged(std::size_t index) const {
    const auto& [at, fingerprint] = *gradients_[index].ready;
    detail::check_local_read(tensors_[index], step_name(), site());
    if (gradient_hash(tensors_[index], site()) == fingerprint) return;
    const int rank = group_.global_rank(group_.rank());
    throw RaceError(
        fmt::format("rank {} changed the gradient of {} after its ready() at {}, so the change "
                    "would be lost\nhint: call ready() after the gradient's last write",
                    rank, detail::quote(gradients_[index].name), detail::location_of(at)),
        {rank});
  }

  /// Starts the allreduces of complete buckets. It keeps to the order of the buckets, because
  /// members may finish their gradients in different orders.
  void start_ready_buckets() {
    for (std::size_t b = reductions_.size(); b < buckets_.size() && pending_[b] == 0; ++b) {
      const Tensor& flat = buckets_[b].flat;
      record_reduction(flat);
      CommHandle& reduction = reductions_.emplace_back();
      if (group_.size() > 1) reduction = group_.iallreduce(flat, ReduceOp::Sum, site());
      if (launches_at_once_) reduction = launch_if_queued(group_, std::move(reduction), site());
    }
  }

  int terms_;  // The number of this member's micro-batches.
  bool checks_ready_;
  std::vector<Bucket> buckets_;
  // These two are indexed as register_parameter() numbers the trained parameters.
  std::vector<Tensor> tensors_;
  std::vector<Gradient> gradients_;

  std::optional<StepPass> last_pass_;
  ForwardGradients forward_gradients_;
  std::vector<bool> declared_;  // Which gradients are among Stage::forward_gradients.
  std::optional<WriteCheck> write_check_;
  bool launches_at_once_ = false;
  std::vector<std::size_t> pending_;  // For each bucket, the gradients not yet accumulated.
  bool holds_buckets_ = false;        // Whether the allreduces wait for the end of the last pass.
  std::vector<CommHandle> reductions_;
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
}

void DataParallel::ready(std::string_view name, CallSite site) {
  static_cast<BucketSync&>(sync()).ready(name, site);
}

}  // namespace rankwise::train
