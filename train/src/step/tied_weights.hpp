// Finds the weights that several stages of a pipeline hold under one name, and sums their
// gradients. A GradientSync keeps one for the pipeline that runs its steps.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "drift/watches.hpp"
#include "parameters/gradient_status.hpp"
#include "parameters/parts.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/operation.hpp"
#include "util/buffer_pool.hpp"

namespace rankwise::train {

/// A parameter as the model declares it, before any sharding.
struct ModelParameter {
  std::string name;
  DType dtype;
  Piece piece;
  std::shared_ptr<bool> used;  ///< It is null if the parameter is frozen.
};

/// The tied weights that one member holds, and the stages that share each of them.
class TiedWeights {
 public:
  /// Collective over the pipeline's `stages`. `local` is what this member holds of `model`. All
  /// stages throw a MismatchError if two have one name for parameters that cannot be tied.
  TiedWeights(const ProcessGroup& stages, std::span<const ModelParameter> model,
              const Parameters& local, const detail::HelperCall& call);

  const ProcessGroup& stages() const { return stages_; }
  const ReplicaWatch& watch() const { return watch_; }

  /// Collective over the stages that share a weight: adds up their sums in the order of the stages.
  /// `sums` has a tensor for each of `local`.
  void add_sums(std::span<const Tensor> sums, const CallSite& site) const;
  /// Does the same for their counts of uses. `uses` has an element for each of `model`.
  void add_uses(const Tensor& uses, bool host_only, const CallSite& site);
  /// If the parameter with this index in `local` is tied, notes its final gradient, by which a
  /// second sum can be found. Otherwise it returns null.
  std::shared_ptr<const detail::TiedGradient> note_gradient(std::size_t parameter,
                                                            const CallSite& site) const;
  /// Notes a call that the program makes between two steps.
  void note_call(const Operation& call, bool host_only) const;

  /// Keeps a call that the program makes between two steps from summing a tied gradient again.
  /// Before an allreduce over all its holders, all but the first clear their copy, so that the
  /// result is the same sum. Any other call that passes it to a holder is a UsageError.
  void prevent_second_sum(const Operation& call) const;

 private:
  struct Tie {
    std::size_t index;         // In `local`.
    std::int64_t model_index;  // In `model`.
    Parameter parameter;
    std::vector<int> holders;  // Their stages, in rising order.
    // One row for each other holder's sum. Between steps, it holds `gradient->copy`.
    Tensor received;
    std::shared_ptr<detail::TiedGradient> gradient;
  };

  void add_over_holders(const ProcessGroup& group, const Tie& tie, const Tensor& own,
                        const Tensor& rows, const CallSite& site) const;

  ProcessGroup stages_;
  std::vector<Tie> ties_;  // In the order of their names, which all holders share.
  BufferPool pool_;        // For the counts of uses.
  ReplicaWatch watch_;
};

}  // namespace rankwise::train
