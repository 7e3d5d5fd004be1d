// Implements TiedWeights. The stages exchange their parameters' names once. In each step, every
// holder of a tied weight then sends its gradient to every other holder.

#include "step/tied_weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "rankwise/batch.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/memory.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "util/capture.hpp"

namespace rankwise::train {
namespace {

using Extents = std::vector<std::int64_t>;

/// What a stage tells the others about a parameter whose name they share.
struct StageCopy {
  std::string name;
  std::string type;  ///< The dtype, the whole shape, and whether it is frozen.
  Extents whole;
  Extents corner;
  Extents block;
  std::pair<std::int64_t, std::int64_t> declared;  ///< The first element and the count.
  std::pair<std::int64_t, std::int64_t> held;      ///< The same, after sharding.
  std::uint64_t fingerprint = 0;                   ///< Of the values held.

  Piece piece() const { return {{whole, corner, block, declared.first}, declared.second}; }
  bool is_cut_like(const StageCopy& other) const {
    return corner == other.corner && block == other.block && declared == other.declared;
  }

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(StageCopy, name, type, whole, corner, block, declared, held,
                                 fingerprint)
};

/// CBOR carries names that are not UTF-8, which JSON's text would refuse.
template <class T>
std::vector<std::vector<T>> gather_lists(const detail::HelperCall& call,
                                         const std::vector<T>& own) {
  std::string packed;
  nlohmann::json::to_cbor(nlohmann::json(own), packed);
  std::vector<std::vector<T>> all;
  for (const std::string& bytes : call.gather(packed, std::nullopt))
    all.push_back(nlohmann::json::from_cbor(bytes).get<std::vector<T>>());
  return all;
}

StageCopy stage_copy_of(const ModelParameter& parameter, const Parameter* local,
                        const CallSite& site) {
  const auto extents = [](const Shape& shape) { return Extents(shape.begin(), shape.end()); };
  const Part& part = parameter.piece.part;
  StageCopy copy{parameter.name,
                 fmt::format("{}{}{}", to_string(parameter.dtype), to_string(part.whole),
                             parameter.used ? "" : " (frozen)"),
                 extents(part.whole),
                 extents(part.corner),
                 extents(part.block),
                 {part.first, parameter.piece.count}};
  if (local != nullptr && parameter.used) {
    copy.held = {local->part ? local->part->first : 0, local->value.numel()};
    // The top bit gives the message one length, and so one time, with values and without.
    copy.fingerprint = detail::fingerprint(local->value, site) | std::uint64_t{1} << 63;
  }
  return copy;
}

/// Returns why two stages cannot have these parameters under one name, or an empty string. They can
/// if the two are equal, or are parts of one tensor that have no element in common.
std::string why_not_tied(const StageCopy& a, const StageCopy& b) {
  if (a.type != b.type) return fmt::format("as {} and as {}", a.type, b.type);
  if (!a.is_cut_like(b)) {
    bool overlapping = false;
    for_each_common_run(a.piece(), b.piece(), [&](const Run&) { overlapping = true; });
    return overlapping ? "in parts that overlap, but are not the same" : "";
  }
  if (a.held != b.held) return "in shards that are cut differently; give it a unit of its own";
  return a.fingerprint == b.fingerprint ? "" : "with different values";
}

/// For each name that several stages have, their copies by stage.
using SharedNames = std::map<std::string, std::map<int, StageCopy>>;

SharedNames find_shared_names(const detail::HelperCall& call, std::span<const ModelParameter> model,
                              const Parameters& local) {
  std::vector<std::string> names;
  for (const ModelParameter& parameter : model) {
    names.push_back(parameter.name);
    names.back() += parameter.used ? 'T' : 'F';
  }
  std::map<std::string, std::string> kinds;  // A 'T' for each stage that trains it, or else an 'F'.
  for (const std::vector<std::string>& of_stage : gather_lists(call, names)) {
    for (const std::string& name : of_stage) kinds[name.substr(0, name.size() - 1)] += name.back();
  }
  std::erase_if(kinds, [](const auto& entry) {
    return entry.second.size() == 1 || entry.second.find('T') == std::string::npos;
  });
  if (kinds.empty()) return {};

  std::map<std::string_view, const Parameter*> held;
  for (const Parameter& parameter : local) held[parameter.name] = &parameter;
  std::vector<StageCopy> own;
  for (const ModelParameter& parameter : model) {
    if (kinds.contains(parameter.name))
      own.push_back(stage_copy_of(parameter, held[parameter.name], call.site));
  }
  SharedNames shared;
  const std::vector<std::vector<StageCopy>> all = gather_lists(call, own);
  for (int stage = 0; stage < std::ssize(all); ++stage) {
    for (const StageCopy& copy : all[stage]) shared[copy.name][stage] = copy;
  }
  return shared;
}

void require_tied(const detail::HelperCall& call, const std::map<int, StageCopy>& copies) {
  for (auto a = copies.begin(); a != copies.end(); ++a) {
    for (auto b = std::next(a); b != copies.end(); ++b) {
      const std::string reason = why_not_tied(a->second, b->second);
      if (reason.empty()) continue;
      call.throw_on_all_members([&] {
        std::vector ranks{call.group.global_rank(a->first), call.group.global_rank(b->first)};
        const std::string text = fmt::format(
            "{} at {}: stages {} and {} (ranks {} and {}) both hold parameter {}, but {}\n"
            "hint: one name ties the weights, which must then be equal; other weights need names "
            "of their own",
            call.name, call.location(), a->first, b->first, ranks[0], ranks[1],
            detail::quote(a->second.name), reason);
        std::ranges::sort(ranks);
        return MismatchError(text, ranks);
      });
    }
  }
}

bool adds_inputs(const Operation& call) {
  return (call.kind == CallKind::AllReduce || call.kind == CallKind::Reduce ||
          call.kind == CallKind::ReduceScatter) &&
         (call.op == ReduceOp::Sum || call.op == ReduceOp::Avg);
}

bool covers(const Tensor& outer, const Tensor& inner) {
  const auto* begin = static_cast<const std::byte*>(outer.data());
  const auto* first = static_cast<const std::byte*>(inner.data());
  return begin <= first && first + inner.bytes() <= begin + outer.bytes();
}

}  // namespace

TiedWeights::TiedWeights(const ProcessGroup& stages, std::span<const ModelParameter> model,
                         const Parameters& local, const detail::HelperCall& call)
    : stages_(stages) {
  for (const auto& [name, copies] : find_shared_names(call, model, local)) {
    require_tied(call, copies);
    const auto parameter = std::ranges::find(local, name, &Parameter::name);
    if (parameter == local.end() || parameter->value.numel() == 0) continue;
    Tie tie{static_cast<std::size_t>(parameter - local.begin()),
            std::ranges::find(model, name, &ModelParameter::name) - model.begin(), *parameter};
    for (const auto& [stage, copy] : copies) {
      if (copy.is_cut_like(copies.at(stages.rank()))) tie.holders.push_back(stage);
    }
    if (tie.holders.size() == 1) continue;
    watch_.add(stages, tie.holders.front(), *parameter);
    const Tensor& gradient = parameter->gradient;
    tie.received =
        Tensor::zeros({tie.holders.size() - 1, gradient.numel()},
                      detail::accumulator_of(gradient.dtype()), gradient.device(), call.site);
    tie.gradient = std::make_shared<detail::TiedGradient>();
    tie.gradient->stages = static_cast<int>(tie.holders.size());
    tie.gradient->copy = detail::view_as(tie.received, gradient);
    ties_.push_back(std::move(tie));
  }
}

void TiedWeights::add_over_holders(const ProcessGroup& group, const Tie& tie, const Tensor& own,
                                   const Tensor& rows, const CallSite& site) const {
  std::vector<Tensor> terms;
  Batch batch(group);
  std::int64_t row = 0;
  for (const int holder : tie.holders) {
    if (holder == stages_.rank()) {
      terms.push_back(own);
      continue;
    }
    terms.push_back(detail::view_as(rows.slice(row, row + 1), own));
    ++row;
    batch.send(own, holder, site).recv(terms.back(), holder, site);
  }
  batch.submit().wait(Stream::current(own.device()), site);
  fold(terms, own, ReduceOp::Sum, site);
}

void TiedWeights::add_sums(std::span<const Tensor> sums, const CallSite& site) const {
  for (const Tie& tie : ties_) {
    add_over_holders(stages_, tie, detail::flat(sums[tie.index]).named("tied gradient"),
                     tie.received, site);
  }
}

void TiedWeights::add_uses(const Tensor& uses, bool host_only, const CallSite& site) {
  const ProcessGroup group = host_only ? detail::host_only(stages_) : stages_;
  for (const Tie& tie : ties_) {
    const Tensor own = uses.slice(tie.model_index, tie.model_index + 1).named("tied weight used");
    const BufferPool::Allocation rows =
        pool_.acquire({tie.holders.size() - 1}, own.dtype(), own.device(), site);
    add_over_holders(group, tie, own, rows.tensor, site);
  }
}

std::shared_ptr<const detail::TiedGradient> TiedWeights::note_gradient(std::size_t parameter,
                                                                       const CallSite& site) const {
  const auto tie = std::ranges::find(ties_, parameter, &Tie::index);
  if (tie == ties_.end()) return nullptr;
  tie->gradient->copy.copy_from(tie->parameter.gradient, site);
  tie->gradient->exchanged = 0;
  return tie->gradient;
}

// A gradient travels as floats, or as the bytes of an object. The guard's calls have integers.
void TiedWeights::note_call(const Operation& call, bool host_only) const {
  const DType dtype = call.tensor().dtype();
  if (!host_only && !detail::is_float(dtype) && size_of(dtype) > 1) return;
  for (const Tie& tie : ties_)
    tie.gradient->exchanged += std::max(call.in.numel(), call.out.numel());
}

void TiedWeights::prevent_second_sum(const Operation& call) const {
  if (call.kind != CallKind::Send && !adds_inputs(call)) return;
  const Group& group = *call.group;
  for (const Tie& tie : ties_) {
    const Tensor& gradient = tie.parameter.gradient;
    if (!detail::overlap(call.in, gradient)) continue;
    const auto others = std::ranges::count_if(tie.holders, [&](int stage) {
      const int rank = stages_.global_rank(stage);
      if (call.is_transfer()) return rank == group.global_rank(call.peer);
      return stage != stages_.rank() && std::ranges::count(*group.members, rank) > 0;
    });
    if (others == 0) continue;
    if (call.kind != CallKind::AllReduce || others + 1 < std::ssize(tie.holders) ||
        !covers(call.in, gradient) || is_capturing(gradient.device())) {
      throw UsageError(
          fmt::format("the call at {} on rank {} passes the gradient of the tied weight {} to "
                      "another stage, but compute_gradients has summed it over the stages "
                      "already; remove the program's sum",
                      detail::location_of(call.site), group.global_rank(),
                      detail::quote(tie.parameter.name)),
          {group.global_rank()});
    }
    if (tie.holders.front() == stages_.rank()) continue;
    detail::check_local_write(gradient, "allreduce", call.site);
    detail::clear(gradient, call.site);
    // The call may follow an event instead of the current stream.
    Stream::current(gradient.device()).synchronize(call.site);
  }
}

}  // namespace rankwise::train
