// Distributed checkpoints: each rank saves its own shards, and any number of ranks loads them under
// any layout. A model's safetensors files load in the same way. This header is public, and
// docs/checkpoints.md shows its use. Only one thread at a time may use a Checkpoints object.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <vector>

#include "rankwise/preemption.hpp"
#include "rankwise/process_group.hpp"
#include "rankwise/train/state.hpp"

namespace rankwise::train {

/// Reports a checkpoint that cannot be written, is damaged, or does not match the state that loads
/// it. The message names the file. In a collective call all members throw the same error, and the
/// group stays usable.
struct CheckpointError : Error {
  using Error::Error;
};

/// The options of Checkpoints. All members must pass the same values.
struct CheckpointOptions {
  /// The number of this run's checkpoints to keep. The others are removed once a new one is safely
  /// on disk. 0 keeps all.
  int keep = 2;
  /// Whether a save hashes the tensors that have replicas, to compare them. Replicas that differ
  /// are then a MismatchError, because only one of them is stored.
  bool compare_replicas = true;
};

/// Saves and loads the checkpoints of one run, in a folder that all members can reach. Each
/// checkpoint is a subfolder, which exists either completely or not at all. A checkpoint loads on
/// any number of ranks, however they split the tensors.
///
/// A run is one world or all generations of an elastic job, together with the earlier ones from
/// which it has resumed. The first save locks the folder against other runs' saves, until the
/// object is destroyed or the world ends.
///
/// The destructor and the end of the world each finish a pending save, without a collective. If
/// that save fails, the rank's next save, wait() or load throws its error. If there is none, the
/// error ends the world when the rank ends, so that run() or Process::close() throws it. Under
/// run_elastic(), a save that is pending when the world fails goes on in the background, and its
/// error is only printed.
class Checkpoints {
  using Here = std::source_location;

 public:
  /// Touches no file: the first save creates the folder. Throws a UsageError if `folder` is empty
  /// or `keep` is negative.
  Checkpoints(ProcessGroup group, std::filesystem::path folder, CheckpointOptions options = {});

  /// Collective: saves the members' states as a new checkpoint, and then removes old ones as `keep`
  /// says. It blocks until the checkpoint is on disk, and returns the checkpoint's folder.
  ///
  /// All members must pass the same step, which is at least 0. Between them, their states must hold
  /// every element of each tensor. Members that disagree, or whose parts leave a gap or overlap,
  /// get a MismatchError. Throws a CheckpointError if writing fails, if another live run holds the
  /// folder, or if the folder's latest checkpoint is another run's and this run has not loaded from
  /// the folder since. A step below the latest is refused too, unless this object has loaded a
  /// checkpoint from the folder. A tensor without values is a UsageError, here and in a load.
  /// So is any save under the config's device "meta".
  std::filesystem::path save(std::int64_t step, const State& state,
                             CallSite site = Here::current());

  /// Collective: does what save() does, but returns once this member has copied what it must write
  /// to the host. The program may then change the state. The checkpoint is written and committed in
  /// the background, without any further call. The object keeps the copy's memory for the next one.
  ///
  /// It throws all errors of save() but a failure to write, which the next save, wait() or load
  /// throws on all members, in place of doing its own work. Each of them first waits for this save.
  void start_save(std::int64_t step, const State& state, CallSite site = Here::current());
  /// Collective: blocks until the save that start_save() began is on disk, and returns the
  /// checkpoint's folder. Returns nothing if no save is pending. Throws a CheckpointError if the
  /// save has failed.
  std::optional<std::filesystem::path> wait(CallSite site = Here::current());

  /// Collective on the whole world: if any rank has been asked to end, as by SIGTERM, it finishes
  /// a pending save, saves this step, and ends the world by throwing Preempted. Call it once in
  /// each step. rankwise::save_if_preempted() has the rules. If the pending save has failed, it
  /// prints that error and still saves.
  void save_if_preempted(std::int64_t step, const State& state, CallSite site = Here::current());

  /// Collective: calls load() on the checkpoint that was saved last, and returns its step. If the
  /// folder is missing or has no checkpoint, it returns nothing and leaves the state unchanged. It
  /// never falls back to an older checkpoint when the latest is damaged.
  std::optional<std::int64_t> load_latest(const State& state, CallSite site = Here::current());
  /// Collective: fills the state from the checkpoint in the folder `checkpoint`, and returns its
  /// step. All members must name the same checkpoint. It may hold more tensors than the state, and
  /// floats are converted to the state's dtype.
  ///
  /// A missing name, another shape, a dtype that does not convert, a finite value that would become
  /// infinite and a damaged file are a CheckpointError, which is thrown before any member's state
  /// changes.
  std::int64_t load(const std::filesystem::path& checkpoint, const State& state,
                    CallSite site = Here::current());

  /// Returns the folders of the complete checkpoints, in the order in which they were saved. It is
  /// not collective, and does not wait for a pending save.
  std::vector<std::filesystem::path> list() const;

 private:
  class Saver;

  ProcessGroup group_;
  std::filesystem::path folder_;
  bool resumed_ = false;          // Whether load() has read a checkpoint in `folder_`.
  std::shared_ptr<Saver> saver_;  // Copies of this object share it.
};

/// Collective: fills the state from a model in the safetensors format. `path` names a file, the
/// index "model.safetensors.index.json" of a sharded model, or a folder that holds that index or
/// "model.safetensors". All members must name the same model, and each reads only its own parts.
///
/// The model may hold more tensors than the state, and floats are converted to the state's dtype.
/// An entry that the model lacks is left unchanged, unless it is a weight. A missing weight, a
/// model with none of the state's names, and all that Checkpoints::load() refuses are a
/// CheckpointError, which is thrown before any member's state changes.
void load_safetensors(const ProcessGroup& group, const std::filesystem::path& path,
                      const State& state, CallSite site = std::source_location::current());

/// Returns the sorted names of the tensors in the model that `path` names, as it does for
/// load_safetensors(). It is not collective. Throws a CheckpointError if a file is damaged.
std::vector<std::string> safetensors_names(const std::filesystem::path& path);

/// The options of export_checkpoint().
struct ExportOptions {
  bool weights_only = false;  ///< Whether to leave out everything but the parameters.
  /// If it is set, the export calls it at least once for each 64 MiB. When it returns true, the
  /// export removes what it has written and throws a CheckpointError.
  std::function<bool()> cancelled = nullptr;
};

/// Joins the shards of a checkpoint into one safetensors file of whole tensors, and returns the
/// checkpoint's step. `checkpoint` names one checkpoint, or a folder of checkpoints, of which it
/// takes the latest. It needs no world, and about 64 MiB of memory besides the manifest.
///
/// An existing `file` is replaced only once the new one is complete. Throws a CheckpointError if
/// reading or writing fails, if `file` lies in a checkpoint, or if it exists and is not a regular
/// file, such as a link.
std::int64_t export_checkpoint(const std::filesystem::path& checkpoint,
                               const std::filesystem::path& file,
                               const ExportOptions& options = {});

}  // namespace rankwise::train
