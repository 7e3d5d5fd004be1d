// Implements TiedWeights. The stages exchange their parameters' names once. In each step, every
// holder of a tied weight then sends its gradient to every other holder.

#include "step/tied_weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "parameters/packing.hpp"
#include "rankwise/batch.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/memory.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "util/capture.hpp"

namespace rankwise::train {
namespace {

/// What a stage tells the others about a parameter whose name they share.
struct StageCopy {
  std::string name;
  std::string type;  ///< The dtype, the whole shape, and whether it is frozen.
  Piece declared;
  std::pair<std::int64_t, std::int64_t> held;  ///< The first element and the count, after sharding.
  std::int64_t fingerprint = 0;                ///< A hash of the values held.

  bool is_cut_like(const StageCopy& other) const {
    const Part& a = declared.part;
    const Part& b = other.declared.part;
    return a.corner == b.corner && a.block == b.block && a.first == b.first &&
           declared.count == other.declared.count;
  }
};

/// `local` is what this member holds of the parameter, or null.
void pack_stage_copy(Packer& out, const ModelParameter& parameter, const Parameter* local,
                     const CallSite& site) {
  out.text(parameter.name);
  out.text(fmt::format("{}{}{}", to_string(parameter.dtype), to_string(parameter.piece.part.whole),
                       parameter.used ? "" : " (frozen)"));
  out.piece(parameter.piece);
  if (local == nullptr || !parameter.used) {
    out.number(0).number(0).number(0);
    return;
  }
  out.number(local->part ? local->part->first : 0).number(local->value.numel());
  out.number(static_cast<std::int64_t>(detail::fingerprint(local->value, site)));
}

StageCopy unpack_stage_copy(Unpacker& in) {
  return {in.text(), in.text(), in.piece(), {in.number(), in.number()}, in.number()};
}

/// Returns why two stages cannot have these parameters under one name, or an empty string. They can
/// if the two are equal, or are parts of one tensor that have no element in common.
std::string why_not_tied(const StageCopy& a, const StageCopy& b) {
  if (a.type != b.type) return fmt::format("as {} and as {}", a.type, b.type);
  if (!a.is_cut_like(b)) {
    bool overlapping = false;
    for_each_common_run(a.declared, b.declared, [&](const Run&) { overlapping = true; });
    return overlapping ? "in parts that overlap, but are not the same" : "";
  }
  if (a.held != b.held) return "in shards that are cut differently; give it a unit of its own";
  return a.fingerprint == b.fingerprint ? "" : "with different values";
}

/// For each name that several stages have, their copies by stage.
using SharedNames = std::map<std::string, std::map<int, StageCopy>>;

SharedNames find_shared_names(const detail::HelperCall& call, std::span<const ModelParameter> model,
                              const Parameters& local) {
  Packer names;
  for (const ModelParameter& parameter : model)
    names.text(parameter.name).number(parameter.used ? 1 : 0);
  struct Holders {
    int stages = 0;
    bool any_trains = false;
  };
  std::map<std::string, Holders> holders;
  for (const std::string& bytes : call.gather(names.bytes, std::nullopt)) {
    for (Unpacker in{bytes}; !in.bytes.empty();) {
      Holders& of_name = holders[in.text()];
      ++of_name.stages;
      of_name.any_trains |= in.number() != 0;
    }
  }
  std::erase_if(holders, [](const auto& entry) {
    return entry.second.stages == 1 || !entry.second.any_trains;
  });
  if (holders.empty()) return {};

  std::map<std::string_view, const Parameter*> held;
  for (const Parameter& parameter : local) held[parameter.name] = &parameter;
  Packer own;
  for (const ModelParameter& parameter : model) {
    if (holders.contains(parameter.name))
      pack_stage_copy(own, parameter, held[parameter.name], call.site);
  }
  SharedNames shared;
  const std::vector<std::string> all = call.gather(own.bytes, std::nullopt);
  for (int stage = 0; stage < std::ssize(all); ++stage) {
    for (Unpacker in{all[stage]}; !in.bytes.empty();) {
      const StageCopy copy = unpack_stage_copy(in);
      shared[copy.name][stage] = copy;
    }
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
