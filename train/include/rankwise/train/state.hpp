// State, the named tensors, numbers and random streams that a rank saves in a checkpoint, like a
// state_dict in PyTorch. This header is public, but only the training library and its tests may use
// its part in `detail`. Only one thread at a time may change a State.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "rankwise/random.hpp"
#include "rankwise/train/parameter.hpp"

namespace rankwise::train {
class State;
}

namespace rankwise::detail {

/// One named entry of a State.
struct StateEntry {
  Tensor tensor;
  std::optional<train::Part> part;
  bool is_weight = false;
  /// These two are set if the real value lives outside `tensor`. The first copies it into the
  /// tensor before a save, and the second copies it back after a load.
  std::function<void()> before_save;
  std::function<void()> after_load;
  /// If it is set, a checkpoint may lack the entry. The load then calls it with the
  /// checkpoint's step.
  std::function<void(std::int64_t)> if_missing;
  /// If it is set, a load shows it the stored elements before anything changes. It returns why they
  /// must not be loaded, or an empty string.
  std::function<std::string(const Tensor&)> why_refused;
  /// The narrower dtype in which the program computes, if `tensor` holds master weights.
  std::optional<DType> used_as;
  /// If it has elements, a load writes the rounded `tensor` to it.
  Tensor working_value;
  /// Whether only an optimizer's step changes it. Like a weight, it then needs no copy at a commit.
  bool is_optimizer_state = false;
};

/// Returns the state with all its entries marked as an optimizer's.
train::State as_optimizer_state(train::State state);

/// Makes a load refuse values of the entry `name` that would overflow as a `dtype`.
void limit_to(train::State& state, const std::string& name, DType dtype);

/// Returns the entries of a state, by name.
const std::map<std::string, StateEntry>& entries_of(const train::State& state);

}  // namespace rankwise::detail

namespace rankwise::train {

/// Lists by name what a rank saves in a checkpoint and loads from one. It holds views, not copies,
/// so it can be built once, and whatever it views must outlive it. Ranks that add the same name and
/// part hold replicas, which are stored once.
///
/// Each function that adds entries returns this state. It throws a UsageError for a name that is
/// already present, is not valid UTF-8, or is "__metadata__", which safetensors reserves.
class State {
 public:
  /// Adds a tensor on the host or a GPU. With `part`, it is that part of a larger tensor, and may
  /// end in padding. A part that does not fit its whole is a UsageError.
  State& add(const std::string& name, const Tensor& tensor, std::optional<Part> part = {});
  /// Adds an integer, which must be equal on all ranks that add this name.
  State& add(const std::string& name, std::int64_t& number);
  /// Adds a floating-point number, which must be equal on all ranks that add this name.
  State& add(const std::string& name, double& number);
  /// Adds the seed and position of a random stream, which must be equal on all ranks that add
  /// this name.
  State& add(const std::string& name, Random& stream);
  /// Adds the value of each parameter under its name, and marks it as a weight. An export with
  /// ExportOptions::weights_only keeps only such entries. A Parameter::working_value is not saved,
  /// and a load writes the rounded value to it.
  State& add(const Parameters& parameters);
  /// Adds all entries of another state, such as an optimizer's or a sampler's, with `prefix` in
  /// front of their names. A prefix keeps apart two states that use the same names.
  State& add(const State& other, const std::string& prefix = {});
  /// Adds this rank's rank_random() stream, under a name that no other rank uses. If a checkpoint
  /// lacks this rank, because a smaller world saved it, the load gives the rank a new stream.
  State& add_rank_random(const ProcessGroup& group);

  /// Returns the size in bytes of all entries on this rank. Meta tensors count too.
  std::size_t bytes() const;

 private:
  friend class Sampler;
  friend State detail::as_optimizer_state(State state);
  friend void detail::limit_to(State& state, const std::string& name, DType dtype);
  friend const std::map<std::string, detail::StateEntry>& detail::entries_of(const State& state);

  State& add_entry(const std::string& name, detail::StateEntry entry);

  std::map<std::string, detail::StateEntry> entries_;
};

}  // namespace rankwise::train
