// Implements ModelGradients. A pass's gradients are put aside only when another pass begins, so a
// backward pass that follows its own forward pass costs nothing.

#include "data_parallel/model_gradients.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "util/capture.hpp"
#include "util/nonzero.hpp"

namespace rankwise::train {

template <class Predicate>
ModelGradients::Indices ModelGradients::select(Predicate is_wanted) const {
  Indices indices;
  for (std::size_t i = 0; i < gradients_.size(); ++i) {
    if (is_wanted(i)) indices.push_back(i);
  }
  return indices;
}

ModelGradients::Indices ModelGradients::used_by(int chunk) const {
  return select([&](std::size_t i) { return step_.chunks->users_of(i).has(chunk); });
}

// The list always has one length, so that its flags are allocated once.
std::vector<bool> ModelGradients::find_written(const Indices& indices) {
  std::vector<Tensor> tensors(gradients_.size());
  for (const std::size_t i : indices) tensors[i] = gradients_[i].tensor;
  return find_nonzero(tensors, flags_, site());
}

void ModelGradients::add(std::string name, Tensor tensor, bool is_sum) {
  gradients_.push_back({std::move(name), std::move(tensor), is_sum});
}

const Tensor& ModelGradients::prepare_checks(const Device& gpu, const CallSite& site) {
  if (!write_check_) write_check_.emplace(gpu, site);
  return write_check_->flag();
}

bool ModelGradients::can_report() const {
  return write_check_ && !is_capturing(write_check_->flag().device());
}

void ModelGradients::begin_step(const Step& step) {
  step_ = step;
  if (!can_report() || !write_check_->take_report(site())) return;
  step_.call->refuse(
      "in an earlier step, `forward` or `loss` wrote a gradient that is not among the stage's "
      "forward_gradients, or a chunk wrote one that is not among its parameters, so the optimizers "
      "have skipped that step and all queued steps since\n"
      "hint: the simulator names the gradient if the config's device is \"cpu\"");
}

void ModelGradients::begin_pass(const StepPass& pass) {
  const std::optional<StepPass> last = std::exchange(last_pass_, pass);
  if (last && last->round == pass.round && last->chunk == pass.chunk) return;
  for (const Gradient& gradient : gradients_)
    detail::check_local_write(gradient.tensor, step_.call->name, site());
  if (!last) {
    for (const Gradient& gradient : gradients_) detail::clear(gradient.tensor, site());
    return;
  }
  put_aside(*last);
  const Indices used = used_by(pass.chunk);
  if (last->chunk != pass.chunk) require_untouched(used);
  for (const std::size_t i : used) {
    if (const auto saved = saved_.extract({pass.round, i}))
      gradients_[i].tensor.copy_from(saved.mapped().tensor, site());
  }
}

void ModelGradients::end_passes() {
  require_untouched(select(
      [&](std::size_t i) { return !step_.chunks->users_of(i).has(0) && !gradients_[i].is_sum; }));
}

void ModelGradients::end_step() const {
  if (can_report()) write_check_->report(site());
}

void ModelGradients::release() noexcept {
  saved_.clear();
  last_pass_.reset();
}

void ModelGradients::put_aside(const StepPass& pass) {
  const Indices used = used_by(pass.chunk);
  if (!pass.backward) {
    for (const std::size_t i : written_by_forward(used)) save(pass.round, i);
    return;
  }
  for (const std::size_t i : used) {
    if (step_.chunks->users_of(i).lowest() != pass.chunk) {
      save(pass.round, i);
    } else if (!gradients_[i].is_sum) {
      detail::clear(gradients_[i].tensor, site());
    }
  }
}

void ModelGradients::save(int round, std::size_t index) {
  const Tensor& gradient = gradients_[index].tensor;
  BufferPool::Allocation& copy = saved_[{round, index}];
  copy = pool_.acquire(gradient.shape(), gradient.dtype(), gradient.device(), site());
  copy.tensor.copy_from(gradient, site());
  detail::clear(gradient, site());
}

// A queued step relies on Stage::forward_gradients, and checks that no other gradient was written.
// Any other step looks at the values, unless the GPU has none.
ModelGradients::Indices ModelGradients::written_by_forward(const Indices& used) {
  Indices written;
  if (!step_.queued) {
    const std::vector<bool> nonzero = find_written(used);
    for (const std::size_t i : used) {
      const Device device = gradients_[i].tensor.device();
      const bool unknown = detail::is_gpu(device) && !detail::has_values(device);
      if (unknown ? step_.chunks->is_written_forward(i) : nonzero[i]) written.push_back(i);
    }
    return written;
  }
  Indices undeclared;
  for (const std::size_t i : used)
    (step_.chunks->is_written_forward(i) ? written : undeclared).push_back(i);
  if (const std::optional<std::size_t> wrong = find_wrong_write(undeclared)) {
    step_.call->refuse(
        fmt::format("`forward` or `loss` wrote the gradient of {}; add that name to the stage's "
                    "forward_gradients",
                    detail::quote(gradients_[*wrong].name)));
  }
  return written;
}

std::optional<std::size_t> ModelGradients::find_wrong_write(const Indices& indices) {
  if (indices.empty()) return std::nullopt;
  if (step_.checks_on_gpu) {
    std::vector<Tensor> tensors;
    tensors.reserve(indices.size());
    for (const std::size_t i : indices) tensors.push_back(gradients_[i].tensor);
    write_check_->expect_zeros(tensors, site());
    return std::nullopt;
  }
  const std::vector<bool> nonzero = find_written(indices);
  const auto found = std::ranges::find_if(indices, [&](std::size_t i) { return nonzero[i]; });
  return found == indices.end() ? std::nullopt : std::optional(*found);
}

void ModelGradients::require_untouched(const Indices& indices) {
  if (const std::optional<std::size_t> wrong = find_wrong_write(indices)) {
    step_.call->refuse(
        fmt::format("a chunk that does not list {} wrote its gradient; add that name to the "
                    "`parameters` of each Stage that uses it",
                    detail::quote(gradients_[*wrong].name)));
  }
}

}  // namespace rankwise::train
