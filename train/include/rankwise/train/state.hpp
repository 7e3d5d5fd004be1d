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

struct StateEntry {
  Tensor tensor;
  std::optional<train::Part> part;
  bool is_weight = false;
  // Optional, for a value that lives elsewhere: copy it to the tensor, and back.
  std::function<void()> before_save;
  std::function<void()> after_load;
  /// If set, a checkpoint may lack the entry. Gets the checkpoint's step.
  std::function<void(std::int64_t)> if_missing;
};

const std::map<std::string, StateEntry>& entries_of(const train::State& state);

}  // namespace rankwise::detail

namespace rankwise::train {

/// What a rank stores in a checkpoint, and loads from one: views, by name. What they view must
/// outlive the State. Ranks that give one name and part hold replicas, which are stored once.
class State {
 public:
  // Each throws a UsageError for a name that stands twice or is no UTF-8.

  /// A tensor on the host or a GPU: all of it, or that part of a larger one.
  State& add(const std::string& name, const Tensor& tensor, std::optional<Part> part = {});
  /// A number that is the same on all ranks that give this name.
  State& add(const std::string& name, std::int64_t& number);
  State& add(const std::string& name, double& number);
  /// A stream that is the same on all ranks that give this name.
  State& add(const std::string& name, Random& stream);
  /// Their values, as the weights.
  State& add(const Parameters& parameters);
  /// The state() of an optimizer, a sampler and so on. A prefix tells two of a kind apart.
  State& add(const State& other, const std::string& prefix = {});
  /// This rank's rank_random(). A rank that the saving world did not have gets a new stream.
  State& add_rank_random(const ProcessGroup& group);

  /// Of all that it views on this rank. Meta tensors count too.
  std::size_t bytes() const;

 private:
  friend class Sampler;
  friend const std::map<std::string, detail::StateEntry>& detail::entries_of(const State& state);

  State& add_entry(const std::string& name, detail::StateEntry entry);

  std::map<std::string, detail::StateEntry> entries_;
};

}  // namespace rankwise::train
