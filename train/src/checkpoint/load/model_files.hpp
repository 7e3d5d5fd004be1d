// Finds the safetensors files of a model that another program has saved, and describes them as a
// manifest, so that they load as a checkpoint does. Only load_safetensors() and safetensors_names()
// use it. It makes no communication call, and every failure is a CheckpointError.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/manifest.hpp"
#include "rankwise/train/state.hpp"

namespace rankwise::train {

/// What the headers of a model's files say.
struct ModelFiles {
  /// Each tensor is one piece without checksums. The files are numbered from 0.
  Manifest manifest;
  /// The name of each file in the model's folder. It is empty for the file that the user named.
  std::vector<std::string> file_names;
  /// The tensors whose dtype Rankwise lacks, each with the file's name for that dtype.
  std::map<std::string, std::string> unknown_dtypes;

  /// Returns the sorted names of all tensors.
  std::vector<std::string> names() const;
};

/// Reads and checks the headers of a file, of the files in an index, or of a folder's model.
ModelFiles read_model_files(const fs::path& path);

/// Converts the description to a message for the other members.
std::string pack_model_files(const ModelFiles& model);
/// Converts it back, and sets StoredFile::path for a member that reaches the model by `path`.
ModelFiles unpack_model_files(std::string_view bytes, const fs::path& path);

/// Returns the state's entries that the model holds. Throws if it lacks a weight, or holds an entry
/// in an unknown dtype.
std::map<std::string, detail::StateEntry> entries_in_model(const ModelFiles& model,
                                                           const fs::path& path,
                                                           const State& state);
/// Returns the reason for refusing a model that lacks the tensor `name`. It suggests a near name.
std::string why_missing(const ModelFiles& model, const std::string& name);

}  // namespace rankwise::train
