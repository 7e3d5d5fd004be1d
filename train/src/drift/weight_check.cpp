// Implements weight_check.hpp with hashes. Once those of replicas differ, require_same() finds the
// parameter and throws the error.

#include "drift/weight_check.hpp"

#include <fmt/format.h>

#include <array>

#include "parameters/trainable.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/detail/util/splitmix.hpp"
#include "rankwise/require_same.hpp"

namespace rankwise::train {

void require_same_weights(const detail::HelperCall& call, const Parameters& parameters) {
  if (call.group.size() == 1) return;
  std::vector<Tensor> weights;
  for (const Parameter& parameter : parameters) {
    if (is_frozen(parameter)) continue;
    for (const Tensor& tensor : {parameter.value, parameter.working_value}) {
      if (tensor.numel() > 0) weights.push_back(tensor.named(parameter.name));
    }
  }
  std::uint64_t hash = 0;
  for (const Tensor& tensor : weights) {
    detail::check_local_read(tensor, call.name, call.site);
    hash = detail::splitmix64(hash + detail::fingerprint(tensor, call.site));
  }
  std::array extremes{hash, ~hash};
  call.group.allreduce(Tensor::wrap(std::span(extremes)).named("hash of the weights"),
                       ReduceOp::Max, call.site);
  if (extremes[0] == ~extremes[1]) return;
  for (const Tensor& tensor : weights) require_same(call.group, tensor, call.site);
}

void require_rounded_masters(const detail::HelperCall& call, const Parameters& parameters) {
  for (const Parameter& parameter : parameters) {
    if (is_frozen(parameter) || !has_working_value(parameter)) continue;
    const Tensor& working = parameter.working_value;
    const Tensor rounded = parameter.value.to(working.dtype(), call.site);
    if (detail::fingerprint(rounded, call.site) == detail::fingerprint(working, call.site))
      continue;
    call.refuse(fmt::format(
        "the 16-bit weights of {} differ from their float32 masters, from which the optimizer "
        "will overwrite them\n"
        "hint: set the weights before the constructor of DataParallel, or load them into its "
        "state() or parameters()",
        detail::quote(parameter.name)));
  }
}

}  // namespace rankwise::train
