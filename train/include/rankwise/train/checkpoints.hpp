#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <source_location>
#include <vector>

#include "rankwise/process_group.hpp"
#include "rankwise/train/state.hpp"

namespace rankwise::train {

/// A checkpoint cannot be written, is damaged, or does not fit. It names the file. All members
/// throw it, and the group stays usable.
struct CheckpointError : Error {
  using Error::Error;
};

/// For Checkpoints. All members give the same.
struct CheckpointOptions {
  /// Once a new one is safe, all but this many are removed. 0 keeps all.
  int keep = 2;
  /// Replicas that differ are a MismatchError, since only one is stored. It costs a hash of each.
  bool compare_replicas = true;
};

/// One run's checkpoints, in a folder that all members share. Each is a folder in it, and is there
/// whole or not at all. It loads on any number of ranks, however they share the tensors out.
class Checkpoints {
  using Here = std::source_location;

 public:
  /// It touches no file: the first save makes the folder.
  Checkpoints(ProcessGroup group, std::filesystem::path folder, CheckpointOptions options = {});

  /// Collective: stores the members' states, which together hold each tensor whole. Returns the
  /// checkpoint's folder once it is on the disk.
  std::filesystem::path save(std::int64_t step, const State& state,
                             CallSite site = Here::current());

  /// Collective: fills the state from the last one saved, and returns its step, if there is one.
  std::optional<std::int64_t> load_latest(const State& state, CallSite site = Here::current());
  /// Collective: the same from any checkpoint. It may hold more than the state, and floats of
  /// another dtype. If it does not fit one member, no state changes; a damaged one may leave it
  /// partly filled.
  std::int64_t load(const std::filesystem::path& checkpoint, const State& state,
                    CallSite site = Here::current());

  /// The folders of the finished checkpoints, the oldest first.
  std::vector<std::filesystem::path> list() const;

 private:
  ProcessGroup group_;
  std::filesystem::path folder_;
  CheckpointOptions options_;
  bool resumed_ = false;
  std::filesystem::path just_loaded_;  // The next save prunes the later ones before it.
};

/// For export_checkpoint().
struct ExportOptions {
  bool weights_only = false;  ///< Leave out all but the parameters.
};

/// Joins a checkpoint, or the latest in a folder of them, into one safetensors file. It needs no
/// world and little memory. Returns the checkpoint's step.
std::int64_t export_checkpoint(const std::filesystem::path& checkpoint,
                               const std::filesystem::path& file, ExportOptions options = {});

}  // namespace rankwise::train
