// Implements State, and state_checks.hpp. Every entry is a tensor: a number is wrapped in place,
// and a random stream is copied to and from a tensor of its seed and position.

#include "rankwise/train/state.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "parameters/parts.hpp"
#include "parameters/state_checks.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise::train {
namespace {

std::string why_invalid_name(const std::string& name) {
  if (name == "__metadata__") return "safetensors keeps this name for itself";
  try {
    std::ignore = nlohmann::json(name).dump();
  } catch (const nlohmann::json::exception&) {
    return "the name is no UTF-8";
  }
  return "";
}

std::string why_invalid_working_value(const detail::StateEntry& entry) {
  const Tensor& master = entry.tensor;
  const Tensor& working = entry.working_value;
  if (working.numel() == 0 ||
      (working.shape() == master.shape() && working.device() == master.device() &&
       detail::is_float(working.dtype()) && detail::is_float(master.dtype()))) {
    return "";
  }
  return fmt::format(
      "its value is {} and its working value is {}, but both must be floats of one "
      "shape, on one device",
      to_string(master), to_string(working));
}

detail::StateEntry stream_entry(const std::function<Random&()>& stream) {
  const Tensor tensor = Tensor::zeros({2}, DType::UInt64);
  const std::span stored = tensor.values<std::uint64_t>();
  const auto save = [=] {
    stored[0] = stream().seed();
    stored[1] = stream().position();
  };
  const auto load = [=] { stream() = Random(stored[0], stored[1]); };
  return {.tensor = tensor, .before_save = save, .after_load = load};
}

}  // namespace

State& State::add_entry(const std::string& name, detail::StateEntry entry) {
  std::string reason = entries_.contains(name) ? "the name stands twice" : why_invalid_name(name);
  if (reason.empty()) reason = why_invalid(piece_of(entry.tensor, entry.part));
  if (reason.empty()) reason = why_invalid_working_value(entry);
  if (!reason.empty()) throw UsageError(fmt::format("state {}: {}", detail::quote(name), reason));
  entries_.emplace(name, std::move(entry));
  return *this;
}

State& State::add(const std::string& name, const Tensor& tensor, std::optional<Part> part) {
  return add_entry(name, detail::StateEntry{tensor, std::move(part)});
}

State& State::add(const std::string& name, std::int64_t& number) {
  return add(name, Tensor::wrap(&number, {}, DType::Int64, Device::cpu()));
}

State& State::add(const std::string& name, double& number) {
  return add(name, Tensor::wrap(&number, {}, DType::Float64, Device::cpu()));
}

State& State::add(const std::string& name, Random& stream) {
  return add_entry(name, stream_entry([&stream]() -> Random& { return stream; }));
}

State& State::add(const Parameters& parameters) {
  for (const Parameter& parameter : parameters) {
    detail::StateEntry entry{parameter.value, parameter.part, true};
    entry.working_value = parameter.working_value;
    if (entry.working_value.numel() > 0) entry.used_as = entry.working_value.dtype();
    add_entry(parameter.name, std::move(entry));
  }
  return *this;
}

State& State::add(const State& other, const std::string& prefix) {
  for (auto& [name, entry] : std::map(other.entries_)) add_entry(prefix + name, std::move(entry));
  return *this;
}

State& State::add_rank_random(const ProcessGroup& group) {
  detail::StateEntry entry = stream_entry([group]() -> Random& { return rank_random(group); });
  entry.if_missing = [group](std::int64_t step) {
    rank_random(group) = rank_random(group).keyed(step);
  };
  return add_entry(fmt::format("random/rank-{}", group.global_rank(group.rank())),
                   std::move(entry));
}

std::size_t State::bytes() const {
  std::size_t total = 0;
  for (const auto& [name, entry] : entries_) total += entry.tensor.bytes();
  return total;
}

void require_data(const detail::HelperCall& call, const State& state, bool writes) {
  for (const auto& [name, entry] : detail::entries_of(state)) {
    if (!detail::has_values(entry.tensor.device()))
      call.refuse(fmt::format("{} is a meta tensor, which has no data", detail::quote(name)));
  }
  if (writes) require_writable(call, state);
}

void require_writable(const detail::HelperCall& call, const State& state) {
  for (const auto& [name, entry] : detail::entries_of(state)) {
    if (entry.tensor.read_only() || entry.working_value.read_only())
      call.refuse(fmt::format("{} wraps const memory", detail::quote(name)));
  }
}

void require_none_in_flight(const detail::HelperCall& call, const State& state, bool writes) {
  for (const auto& [name, entry] : detail::entries_of(state)) {
    const Tensor elements = without_padding(entry.tensor, entry.part);
    writes ? detail::check_local_write(elements, call.name, call.site)
           : detail::check_local_read(elements, call.name, call.site);
    if (writes && entry.working_value.numel() > 0) {
      detail::check_local_write(without_padding(entry.working_value, entry.part), call.name,
                                call.site);
    }
  }
}

void finish_load(const detail::StateEntry& entry, const CallSite& site) {
  if (entry.working_value.numel() > 0) {
    convert(without_padding(entry.tensor, entry.part),
            without_padding(entry.working_value, entry.part), site);
    if (detail::is_gpu(entry.tensor.device()))
      Stream::current(entry.tensor.device()).synchronize(site);
  }
  if (entry.after_load) entry.after_load();
}

}  // namespace rankwise::train

rankwise::train::State rankwise::detail::as_optimizer_state(train::State state) {
  for (auto& [name, entry] : state.entries_) entry.is_optimizer_state = true;
  return state;
}

const std::map<std::string, rankwise::detail::StateEntry>& rankwise::detail::entries_of(
    const train::State& state) {
  return state.entries_;
}

void rankwise::detail::limit_to(train::State& state, const std::string& name, DType dtype) {
  state.entries_.at(name).used_as = dtype;
}
