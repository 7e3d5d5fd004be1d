#include "rankwise/train/data_parallel.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <map>

#include "accumulator.hpp"
#include "buckets.hpp"
#include "elementwise.hpp"
#include "rankwise/batch.hpp"
#include "rankwise/detail/host_only.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "trainable.hpp"
#include "updates.hpp"

namespace rankwise::train {
namespace {

struct Share {
  int first;
  int count;
};

/// A member's consecutive micro-batches. In tree order they are one whole subtree, so the members'
/// own tree completes the tree over all micro-batches.
Share share_of(int micro_batches, bool tree_order, int rank, int size) {
  const std::int64_t total = micro_batches;
  const auto run =
      static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>((total + size - 1) / size));
  const auto start = [&](int member) {
    return static_cast<int>(tree_order ? std::min(member * run, total) : total * member / size);
  };
  return {start(rank), start(rank + 1) - start(rank)};
}

}  // namespace

class DataParallel::State {
 public:
  State(ProcessGroup group, const Parameters& parameters, DataParallelOptions options)
      : group_(std::move(group)),
        parameters_(trainable(parameters)),
        buckets_(pack_buckets(parameters_, options.bucket_bytes)) {
    if (options.micro_batches < 0) {
      throw UsageError(fmt::format("micro_batches is {}, below 0", options.micro_batches));
    }
    const int total = options.micro_batches == 0 ? group_.size() : options.micro_batches;
    share_ = share_of(total, options.tree_order, group_.rank(), group_.size());
    // Names are compared, so members with other options get an error in place of a wrong mean.
    samples_ = Tensor::zeros({}, DType::Int64)
                   .named(fmt::format("samples in {} micro-batches{}", total,
                                      options.tree_order ? " in tree order" : ""));
    for (std::size_t b = 0; b < buckets_.size(); ++b) {
      for (std::size_t i = 0; i < buckets_[b].views.size(); ++i) {
        const Parameter& parameter = parameters_[buckets_[b].parameters[i]];
        gradients_.emplace(parameter.name,
                           Gradient{parameter.gradient, b,
                                    Accumulator(buckets_[b].views[i], parameter.gradient.dtype(),
                                                share_.count, options.tree_order)});
      }
    }
  }

  std::int64_t compute_gradients(const Backward& backward, const CallSite& site) {
    if (step_ != nullptr) throw UsageError("compute_gradients was called from its own callback");
    Step step(*this, site);
    std::int64_t& samples = samples_.values<std::int64_t>().front();
    samples = 0;
    for (step.index = 0; step.index < share_.count; ++step.index)
      samples += run_micro_batch(backward);
    if (share_.count == 0) {
      // Adding -0 changes no bit of any sum, not even the sign of a zero.
      for (const Bucket& bucket : buckets_) {
        for_each_element(Fill{-0.0F}, bucket.flat);
      }
      start_ready_buckets();
    }
    detail::host_only(group_).allreduce(samples_, ReduceOp::Sum, site);
    for (std::size_t b = 0; b < buckets_.size(); ++b) {
      step.reductions[b].wait(Stream::current(buckets_[b].flat.device()));
      for_each_element(Mean{samples}, buckets_[b].flat);
    }
    for (const auto& [name, gradient] : gradients_) {
      detail::convert(gradient.accumulator.sum(), gradient.tensor);
    }
    return samples;
  }

  void ready(std::string_view name) {
    const auto found = gradients_.find(name);
    const auto refuse = [&](std::string_view reason) {
      return UsageError(fmt::format("ready({}): {}", detail::quote(name), reason));
    };
    if (step_ == nullptr) throw refuse("call it from within compute_gradients' callback");
    if (found == gradients_.end()) throw refuse("no parameter with a gradient has this name");
    if (found->second.taken) throw refuse("it was ready already in this micro-batch");
    take(found->second);
  }

 private:
  struct Gradient {
    Tensor tensor;
    std::size_t bucket;
    Accumulator accumulator;
    bool taken = false;  // In this micro-batch.
  };

  /// Lives on the stack, so that an exception from the callback unwinds the handles.
  struct Step {
    Step(State& owner, CallSite caller)
        : state(owner), site(std::move(caller)), missing(owner.buckets_.size()) {
      state.step_ = this;
    }
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step() { state.step_ = nullptr; }

    State& state;
    CallSite site;
    int index = 0;                     // Of the micro-batch, among this member's.
    std::vector<std::size_t> missing;  // By bucket: its gradients that are not taken yet.
    std::vector<CommHandle> reductions;
  };

  std::int64_t run_micro_batch(const Backward& backward) {
    for (auto& [name, gradient] : gradients_) {
      detail::clear(gradient.tensor);
      gradient.taken = false;
      ++step_->missing[gradient.bucket];
    }
    const std::int64_t samples = backward(share_.first + step_->index);
    if (samples < 0) throw UsageError(fmt::format("a micro-batch cannot have {} samples", samples));
    for (auto& [name, gradient] : gradients_) {
      if (!gradient.taken) take(gradient);
    }
    return samples;
  }

  void take(Gradient& gradient) {
    gradient.accumulator.add(gradient.tensor, step_->index);
    gradient.taken = true;
    --step_->missing[gradient.bucket];
    if (step_->index == share_.count - 1) start_ready_buckets();
  }

  /// Only in the buckets' order, since members may finish their gradients in different ones.
  void start_ready_buckets() {
    for (std::size_t b = step_->reductions.size(); b < buckets_.size() && step_->missing[b] == 0;
         ++b) {
      step_->reductions.push_back(group_.iallreduce(buckets_[b].flat, ReduceOp::Sum, step_->site));
    }
  }

  ProcessGroup group_;
  Parameters parameters_;
  std::vector<Bucket> buckets_;
  std::map<std::string, Gradient, std::less<>> gradients_;
  Share share_{};
  Tensor samples_;
  Step* step_ = nullptr;
};

DataParallel::DataParallel(const ProcessGroup& group, const Parameters& parameters,
                           DataParallelOptions options, CallSite site)
    : state_(std::make_unique<State>(group, parameters, options)) {
  Batch broadcasts(group);
  for (const Parameter& parameter : parameters) {
    // Members that froze different parameters would add one's gradient to another's.
    const std::string name = is_frozen(parameter) ? parameter.name + " (frozen)" : parameter.name;
    broadcasts.broadcast(parameter.value.named(name), 0, site);
  }
  broadcasts.submit().wait();
}

DataParallel::DataParallel(DataParallel&&) noexcept = default;
DataParallel& DataParallel::operator=(DataParallel&&) noexcept = default;
DataParallel::~DataParallel() = default;

std::int64_t DataParallel::compute_gradients(const Backward& backward, CallSite site) {
  return state_->compute_gradients(backward, site);
}

void DataParallel::ready(std::string_view name) { state_->ready(name); }

}  // namespace rankwise::train
