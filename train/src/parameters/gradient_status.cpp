// Implements GradientStatusTable. It keeps a status only for gradients that are unused, unfinished
// or tied, or that come from a queued step.

#include "parameters/gradient_status.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/squares.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "util/capture.hpp"

namespace rankwise::detail {
namespace {

std::pair<std::uintptr_t, std::uintptr_t> address_range(const Tensor& tensor) {
  const auto begin = reinterpret_cast<std::uintptr_t>(tensor.data());
  return {begin, begin == 0 ? 0 : begin + tensor.bytes()};
}

[[noreturn]] void refuse_gradient(std::string_view name, std::string_view what,
                                  const CallSite& site, std::string_view reason) {
  throw UsageError(
      fmt::format("{} at {}: parameter {}: {}", what, location_of(site), quote(name), reason));
}

double magnitude_of(const Tensor& tensor, const CallSite& site) {
  return std::bit_cast<double>(largest_magnitude(std::span(&tensor, 1), site));
}

/// A second sum needs calls, and multiplies the gradient by the number of stages, apart from
/// rounding. A capture cannot read the values, but the step before it has been checked.
bool is_summed_again(const Tensor& gradient, const TiedGradient& tied, const CallSite& site) {
  if (tied.exchanged < gradient.numel() || train::is_capturing(gradient.device())) return false;
  const double summed_once = magnitude_of(tied.copy, site);
  const double now = magnitude_of(gradient, site);
  return summed_once != 0 && std::abs(now / summed_once / tied.stages - 1) < 1e-5;
}

}  // namespace

const std::shared_ptr<GradientStatusTable>& GradientStatusTable::of_this_thread() {
  thread_local const auto table = std::make_shared<GradientStatusTable>();
  return table;
}

void GradientStatusTable::set(const train::Parameter& parameter, const GradientStatus& status) {
  set_here(parameter, status);
  if (of_this_thread().get() != this) of_this_thread()->set_here(parameter, status);
}

void GradientStatusTable::set_here(const train::Parameter& parameter,
                                   const GradientStatus& status) {
  const auto [begin, end] = address_range(parameter.gradient);
  if (begin == end) return;
  const std::scoped_lock lock(mutex_);
  auto entry = entries_.upper_bound(begin);
  while (entry != entries_.end() && entry->second.begin < end) entry = entries_.erase(entry);
  if (*parameter.used && !status.unfinished && status.tied.expired() && status.uses.numel() == 0)
    return;

  entries_.emplace(end, Entry{begin, end, parameter.used, status, parameter.name});
  if (entries_.size() < prune_at_) return;
  std::erase_if(entries_, [](const auto& other) { return other.second.used.expired(); });
  prune_at_ = 2 * entries_.size() + 1;
}

std::vector<GradientStatusTable::Entry> GradientStatusTable::find(const Tensor& gradient) const {
  std::vector<Entry> found = find_here(gradient);
  if (found.empty() && of_this_thread().get() != this) return of_this_thread()->find_here(gradient);
  return found;
}

std::vector<GradientStatusTable::Entry> GradientStatusTable::find_here(
    const Tensor& gradient) const {
  const auto [begin, end] = address_range(gradient);
  std::vector<Entry> found;
  const std::scoped_lock lock(mutex_);
  for (auto entry = entries_.upper_bound(begin);
       begin < end && entry != entries_.end() && entry->second.begin < end; ++entry) {
    if (entry->second.used.expired()) continue;
    Entry& copy = found.emplace_back(entry->second);
    copy.begin = std::max(copy.begin, begin);
    copy.end = std::min(copy.end, end);
  }
  return found;
}

void GradientStatusTable::require_final(const Tensor& gradient, std::string_view what,
                                        const CallSite& site) const {
  for (const Entry& entry : find(gradient)) {
    if (entry.status.unfinished) {
      refuse_gradient(entry.name, what, site,
                      "its step ran within a step of a larger group, so its gradient is not final "
                      "until that compute_gradients has returned\n"
                      "hint: if the two steps train separate models, set separate_model");
    }
    if (const auto tied = entry.status.tied.lock();
        tied && is_summed_again(gradient, *tied, site)) {
      refuse_gradient(entry.name, what, site,
                      "the pipeline has summed this tied weight's gradient over its stages, and "
                      "the program has summed it again; remove the program's sum");
    }
  }
}

bool GradientStatusTable::is_used(const train::Parameter& parameter, std::string_view what,
                                  const CallSite& site) const {
  if (!*parameter.used) return false;
  std::size_t unused_bytes = 0;
  for (const Entry& entry : find(parameter.gradient)) {
    if (const std::shared_ptr<bool> used = entry.used.lock(); used && !*used)
      unused_bytes += entry.end - entry.begin;
    if (entry.status.uses.numel() > 0 && entry.end - entry.begin < parameter.gradient.bytes()) {
      refuse_gradient(parameter.name, what, site,
                      "its memory covers more than one parameter of queue_gradients, which may "
                      "leave a part of it unused; give the optimizer replicas.parameters()");
    }
  }
  if (unused_bytes == 0) return true;
  if (unused_bytes == parameter.gradient.bytes()) return false;
  refuse_gradient(parameter.name, what, site,
                  "the step left a part of its memory unused, and a parameter is stepped whole or "
                  "not at all; give the optimizer replicas.parameters()");
}

Tensor GradientStatusTable::use_count(const Tensor& gradient) const {
  for (const Entry& entry : find(gradient)) {
    if (entry.status.uses.numel() > 0) return entry.status.uses;
  }
  return {};
}

void GradientStatusTable::add_factor(const std::shared_ptr<GradientFactor>& factor) {
  const std::scoped_lock lock(mutex_);
  factors_.emplace(factor->gradient.data(), factor);
  if (factors_.size() < prune_factors_at_) return;
  std::erase_if(factors_, [](const auto& other) { return other.second.expired(); });
  prune_factors_at_ = 2 * factors_.size() + 1;
}

std::vector<std::shared_ptr<GradientFactor>> GradientStatusTable::factors_of(
    const Tensor& gradient) const {
  std::vector<std::shared_ptr<GradientFactor>> found;
  const auto search = [&](const GradientStatusTable& table) {
    const std::scoped_lock lock(table.mutex_);
    const auto [begin, end] = table.factors_.equal_range(gradient.data());
    for (auto listed = begin; listed != end; ++listed) {
      const std::shared_ptr<GradientFactor> factor = listed->second.lock();
      if (factor && same_memory(factor->gradient, gradient)) found.push_back(factor);
    }
  };
  search(*this);
  if (of_this_thread().get() != this) search(*of_this_thread());
  return found;
}

}  // namespace rankwise::detail
