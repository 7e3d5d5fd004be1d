// Names and lists the entries of the folder that holds a run's checkpoints. A checkpoint is written
// in a temporary folder and committed by a rename, and is renamed again before it is removed. So a
// kill at any instant leaves only complete checkpoints under committed names. Only the code in
// checkpoint/ uses these functions.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/format/files.hpp"

namespace rankwise::train {

/// A complete checkpoint, whose folder has a name such as "000007-step-700".
struct CommittedCheckpoint {
  std::int64_t serial;  ///< Counts the saves, so the latest is known even if steps go back.
  std::int64_t step;
  fs::path path;

  std::string name() const { return path.filename(); }
};

std::string committed_name(std::int64_t serial, std::int64_t step);
bool is_committed_name(const fs::path& path);

/// Returns the checkpoints in `folder`, in the order in which they were saved. A missing folder
/// has none.
std::vector<CommittedCheckpoint> list_committed(const fs::path& folder);
/// Throws a CheckpointError if `folder`, which should hold checkpoints, is itself one.
void require_no_checkpoint(const fs::path& folder);

/// Returns a new name for a temporary folder in `folder`.
fs::path new_temp_path(const fs::path& folder);
/// Returns whether `name` is `stem` followed by a name that new_temp_path() could give.
bool is_temp_name(std::string_view name, std::string_view stem = "");
/// Creates an empty temporary folder in `folder`, and returns its path.
fs::path create_temp_folder(const fs::path& folder);
/// Removes a temporary folder or file, and ignores any error.
void remove_temp(const fs::path& temp_folder) noexcept;
/// Removes all temporary folders in `folder`.
void remove_temp_folders(const fs::path& folder);

}  // namespace rankwise::train
