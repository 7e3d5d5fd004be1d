// Loads one member's State from a checkpoint or a model, in three steps. A load lets all members
// finish each step before any begins the next, so that a failure on one changes nothing on another.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "checkpoint/format/reader.hpp"
#include "rankwise/train/state.hpp"

namespace rankwise::train {

/// A StateLoader makes no communication call, and every failure is a CheckpointError. It keeps a
/// few MiB of small entries in memory from the first step to the last, and reads the large ones in
/// slices.
class StateLoader {
 public:
  using Entries = std::map<std::string, detail::StateEntry>;

  /// The entries must outlive this object.
  StateLoader(Reader reader, const Entries& entries)
      : reader_(std::move(reader)), entries_(entries) {}

  const Manifest& manifest() const { return reader_.manifest(); }

  /// Checks the names, shapes and dtypes of all entries. It reads no file.
  void require_compatible() const;
  /// Step 1 reads and checks all that the state needs, and changes nothing.
  void verify();
  /// Step 2 fills the large entries. It fails only if the files have changed since step 1.
  void fill_large(const CallSite& site);
  /// Step 3 fills the others and the working values, and cannot fail.
  void fill_small(const CallSite& site) const;

 private:
  void require_compatible(const std::string& name, const detail::StateEntry& entry) const;
  void verify(const std::string& name, const detail::StateEntry& entry);
  /// Passes consecutive slices of the entry's elements to `use`, each with the index at which it
  /// begins. They are host tensors of the stored dtype.
  void read_slices(const std::string& name, const detail::StateEntry& entry,
                   const std::function<void(const Tensor&, std::int64_t)>& use);

  Reader reader_;
  const Entries& entries_;
  std::map<std::string, Tensor> small_;
  std::size_t small_bytes_ = 0;
};

}  // namespace rankwise::train
