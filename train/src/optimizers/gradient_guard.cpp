// Implements GradientGuard. The constructor picks one owner for each replicated gradient, and only
// the owner adds that gradient to the global norm. All that changes from step to step lives on the
// gradients' device, where an AdmitJob makes the decisions.

#include "rankwise/train/gradient_guard.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <tuple>

#include "drift/watches.hpp"
#include "optimizers/replica_check.hpp"
#include "optimizers/scaling.hpp"
#include "optimizers/step_jobs.hpp"
#include "parameters/gradient_status.hpp"
#include "parameters/ownership.hpp"
#include "parameters/trainable.hpp"
#include "rankwise/detail/helpers/norm.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "util/capture.hpp"
#include "util/queued_launches.hpp"
#include "util/read_back.hpp"

namespace rankwise::train {
namespace {

/// Returns a scalar view of one field of the GuardValues in `values`. It is read-only if T is
/// const.
template <class T>
Tensor guard_field(const Tensor& values, std::size_t offset) {
  T* address = reinterpret_cast<T*>(static_cast<std::byte*>(values.data()) + offset);
  return Tensor::wrap(address, {}, dtype_of<std::remove_const_t<T>>(), values.device(),
                      std::make_shared<Tensor>(values));
}

}  // namespace

GradientGuard::GradientGuard(ProcessGroup group, const Parameters& parameters, GuardOptions options,
                             CallSite site)
    : group_(std::move(group)),
      options_(options),
      statuses_(detail::GradientStatusTable::of_this_thread()) {
  const detail::HelperCall call("GradientGuard", group_, std::move(site));
  const std::string settings = fmt::format(
      "max_norm {}, loss_scale {} and growth_interval {}", options.max_norm,
      options.loss_scale ? fmt::to_string(*options.loss_scale) : "none", options.growth_interval);
  const double scale = options.loss_scale.value_or(1);
  if (!(options.max_norm > 0 && scale >= 1 && std::isfinite(scale) &&
        options.growth_interval >= 1)) {
    call.refuse(
        fmt::format("it has {}, but the first must be above 0, and the others finite and at "
                    "least 1",
                    settings));
  }

  std::vector<NamedPiece> named_pieces;
  std::vector<std::string> names;
  for (const Parameter& parameter : steppable(parameters)) {
    gradients_.push_back(without_padding(parameter.gradient, parameter.part));
    names.push_back(parameter.name);
    const Tensor value = without_padding(parameter.value, parameter.part);
    detail::check_local_read(value, call.name, call.site);
    // The values are hashed, because equal-sized blocks whose `part` was forgotten look like
    // replicas in every other way.
    named_pieces.push_back({parameter.name, parameter.gradient.dtype(),
                            piece_of(parameter.gradient, parameter.part),
                            detail::fingerprint(value, call.site)});
  }
  names_ = std::make_shared<const std::vector<std::string>>(std::move(names));
  detail::require_same_text(call, settings, "the options",
                            "all members must give the same options");
  const std::vector<Ownership> ownerships = assign_owners(call, named_pieces);
  std::vector<detail::GradientReplica> replicas;
  for (std::size_t i = 0; i < ownerships.size(); ++i) {
    (ownerships[i].owned ? counted_ : uncounted_).push_back(gradients_[i]);
    if (ownerships[i].holders > 1)
      replicas.push_back({named_pieces[i].name, gradients_[i], ownerships[i]});
  }
  replicas_ = std::make_shared<const std::vector<detail::GradientReplica>>(std::move(replicas));
  place(call);
}

void GradientGuard::place(const detail::HelperCall& call) {
  const auto on_gpu = std::ranges::find_if(gradients_, detail::is_gpu, &Tensor::device);
  std::array<bool, 3> any{on_gpu != gradients_.end(), false, false};
  for (const detail::GradientReplica& replica : *replicas_)
    any[detail::is_gpu(replica.gradient.device()) ? 2 : 1] = true;
  call.group.allreduce(call.wrap(std::span(any)), ReduceOp::Or, call.site);
  std::tie(gpu_gradients_, host_replicas_, gpu_replicas_) = std::tuple_cat(any);

  Device device = on_gpu != gradients_.end() ? on_gpu->device() : Device::cpu();
  // NCCL takes tensors on the rank's own GPU only, and makes the host wait for those on the host.
  if (gpu_gradients_ && host_runs_ahead(group_, group_.device())) device = group_.device();
  const Tensor values = Tensor::zeros({sizeof(GuardValues)}, DType::UInt8);
  new (values.data()) GuardValues{.loss_scale = options_.loss_scale.value_or(1)};
  values_ = values.to(device, call.site);
  scratch_ = Tensor::zeros({detail::kNormScratchWords}, DType::UInt64, device, call.site)
                 .named("GradientGuard::admit");
}

bool GradientGuard::admit(CallSite site) {
  queue_admit(site).wait(site);
  return read_back(guard_field<const bool>(values_, offsetof(GuardValues, admitted)), true, site);
}

Tensor GradientGuard::admit_on_stream(CallSite site) {
  queue_admit(std::move(site));
  return guard_field<const bool>(values_, offsetof(GuardValues, admitted));
}

CommHandle GradientGuard::queue_admit(CallSite site) {
  const detail::HelperCall call("GradientGuard::admit", group_, std::move(site));
  // Without clipping and a loss scale, the gradients are only read.
  const bool writes = options_.loss_scale || std::isfinite(options_.max_norm);
  std::vector<Tensor> written;
  for (const Tensor& gradient : gradients_) {
    if (writes && !detail::is_scaled_by_optimizer(gradient)) {
      detail::check_local_write(written.emplace_back(gradient), call.name, call.site);
    } else {
      detail::check_local_read(gradient, call.name, call.site);
    }
    statuses_->require_final(gradient, call.name, call.site);
  }
  const std::vector<Tensor> factors = writes ? optimizers_factors(call) : std::vector<Tensor>();

  // A replica that the norm leaves out may be the only one that overflowed, so those are watched.
  CommHandle norm_call =
      detail::queue_norm(group_,
                         {.shards = counted_,
                          .watched = uncounted_,
                          .scratch = scratch_,
                          .out = guard_field<double>(values_, offsetof(GuardValues, scaled_norm)),
                          .host_only = !gpu_gradients_},
                         call.site);
  compare_replicas(call, norm_call);
  const AdmitJob job{static_cast<GuardValues*>(values_.data()), options_.max_norm,
                     options_.loss_scale ? options_.growth_interval : 0};
  detail::queue_job(
      job, values_.device(), [&] { return Kernel{call.name, {}, {values_}}; }, call.site);
  if (writes) {
    watch_scaling(group_, gradients_,
                  std::array{options_.max_norm, options_.loss_scale.value_or(1)}, values_.device(),
                  call.site);
    const Tensor scale = guard_field<double>(values_, offsetof(GuardValues, scale));
    scale_gradients(written, scale, call.site);
    if (!factors.empty()) set_factors(factors, scale, call.site);
  }
  return norm_call;
}

std::vector<Tensor> GradientGuard::optimizers_factors(const detail::HelperCall& call) const {
  std::vector<Tensor> factors;
  for (std::size_t i = 0; i < gradients_.size(); ++i) {
    const Tensor& gradient = gradients_[i];
    if (!detail::is_scaled_by_optimizer(gradient) || gradient.numel() == 0 ||
        gradient.device() == Device::meta())
      continue;
    const auto refuse = [&](std::string_view reason) {
      call.refuse(fmt::format(
          "parameter {}: its gradient is {}, and would lose its small values if it were scaled in "
          "place, so the optimizer must apply the factor; but {}",
          detail::quote((*names_)[i]), to_string(gradient.dtype()), reason));
    };
    const auto found = statuses_->factors_of(gradient);
    if (found.empty()) {
      refuse(
          "no Sgd or AdamW holds that gradient\nhint: make the optimizer first, from the same "
          "tensors, on the thread that makes or calls the guard; an optimizer of your own needs "
          "float32 gradients");
    }
    for (const std::shared_ptr<detail::GradientFactor>& entry : found) {
      // Each guard has its own list of names, so that list stands for it.
      if (const auto guard = entry->guard.lock(); guard && guard != names_)
        refuse("another guard already sets that factor\nhint: let one guard both unscale and clip");
      entry->guard = names_;
      factors.push_back(entry->factor);
    }
  }
  return factors;
}

void GradientGuard::compare_replicas(const detail::HelperCall& call, CommHandle& norm_call) {
  if (is_capturing(values_.device())) return;
  const bool with_gpus = gpu_replicas_ && std::has_single_bit(step_);
  if (host_replicas_ || with_gpus) {
    norm_call.wait(call.site);
    const double norm =
        read_back(guard_field<double>(values_, offsetof(GuardValues, scaled_norm)), 0.0, call.site);
    if (!std::isfinite(norm)) return;
    std::uint64_t checksum = replica_checksum(*replicas_, with_gpus, call.site);
    call.group.allreduce(call.wrap(std::span(&checksum, 1)), ReduceOp::Sum, call.site);
    if (checksum != 0) require_close_replicas(call, *replicas_, norm);
  }
  ++step_;
}

double GradientGuard::norm(const CallSite& site) const {
  return read_back(norm_tensor(), 0.0, site);
}

double GradientGuard::loss_scale(const CallSite& site) const {
  return options_.loss_scale ? read_back(loss_scale_tensor(), *options_.loss_scale, site) : 1;
}

Tensor GradientGuard::norm_tensor() const {
  return guard_field<const double>(values_, offsetof(GuardValues, norm));
}

Tensor GradientGuard::loss_scale_tensor() const {
  return guard_field<const double>(values_, offsetof(GuardValues, loss_scale));
}

State GradientGuard::state() const {
  if (!options_.loss_scale) return {};
  return State()
      .add("guard/loss_scale", guard_field<double>(values_, offsetof(GuardValues, loss_scale)))
      .add("guard/good_steps",
           guard_field<std::int64_t>(values_, offsetof(GuardValues, good_steps)));
}

}  // namespace rankwise::train
