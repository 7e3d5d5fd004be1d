// Implements model_files.hpp for the layout that Hugging Face's save_pretrained() writes. The files
// in its cache are links, so an index's shards are sought beside the link, not beside its target.

#include "checkpoint/load/model_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/folder/checkpoint_folder.hpp"
#include "checkpoint/format/safetensors.hpp"
#include "parameters/packing.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/detail/util/text_file.hpp"

namespace rankwise::train {
namespace {

constexpr std::string_view kModelName = "model.safetensors";
constexpr std::string_view kIndexName = "model.safetensors.index.json";

bool is_model_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

/// A link counts even if its target is missing.
bool has_entry(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

File open_model_file(const fs::path& path) {
  if (std::error_code error; has_entry(path) && !fs::exists(path, error) && !error)
    fail_at(path, "it is a link to a file that is missing\nhint: download the model again");
  return File::open(path);
}

std::string hint_for_folder(const fs::path& folder) {
  if (is_checkpoint(folder) || !list_committed(folder).empty())
    return "\nhint: load a checkpoint of Rankwise with Checkpoints";
  if (has_entry(folder / "snapshots")) return "\nhint: name one of the folders in its snapshots/";
  std::vector<fs::path> files = folder_entries(folder);
  std::ranges::sort(files);
  for (const std::string_view ending : {".safetensors.index.json", ".safetensors"}) {
    for (const fs::path& file : files) {
      if (file.string().ends_with(ending))
        return "\nhint: name the file itself, such as " + detail::quote(file.filename().string());
    }
  }
  for (const fs::path& file : files) {
    if (file.filename().string().starts_with("pytorch_model"))
      return fmt::format("; {} is PyTorch's pickle\n{}", file.filename().string(), kPickleHint);
  }
  return "";
}

/// Returns the name of the model's file or index in `folder`. Hugging Face prefers the file too.
std::string_view model_in_folder(const fs::path& folder) {
  for (const std::string_view name : {kModelName, kIndexName}) {
    if (has_entry(folder / name)) return name;
  }
  fail_at(folder, fmt::format("it holds neither {} nor {}{}", kModelName, kIndexName,
                              hint_for_folder(folder)));
}

bool stays_in_folder(const std::string& name) {
  const fs::path path = name;
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::ranges::find(path, fs::path("..")) == path.end();
}

/// Returns the names of the tensors in each shard of an index.
std::map<std::string, std::vector<std::string>> read_index(const fs::path& path) {
  const File file = open_model_file(path);
  if (file.size() > kMaxHeaderBytes)
    fail_at(path, fmt::format("it has {} bytes, and an index's limit is 100 MB", file.size()));
  const std::string text = file.read(0, file.size());
  nlohmann::json index;
  try {
    index = nlohmann::json::parse(detail::as_utf8(text));
  } catch (const std::exception& error) {
    require_no_other_format(file);
    fail_at(path, "it is damaged: " + detail::shorten(error.what(), 300));
  }
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object()) {
    fail_at(path,
            "it has no \"weight_map\", so it is no index of shards\nhint: name the model's folder");
  }
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& item : weight_map->items()) {
    if (!item.value().is_string())
      fail_at(path, "it is damaged: it names no file for " + detail::quote(item.key()));
    shards[item.value().get<std::string>()].push_back(item.key());
  }
  for (const auto& [shard, names] : shards) {
    if (!stays_in_folder(shard))
      fail_at(path, fmt::format("its shard {} lies outside its folder", detail::quote(shard)));
    if (!has_entry(path.parent_path() / shard)) {
      fail_at(path, fmt::format("its shard {} is missing\nhint: download or copy all of the "
                                "model's files",
                                detail::quote(shard)));
    }
  }
  return shards;
}

/// Adds a file to the model, with the tensors that an index puts there, or else with all.
void add_model_file(ModelFiles& model, const fs::path& path, std::string file_name,
                    const std::vector<std::string>* indexed) {
  const auto number = static_cast<int>(model.file_names.size());
  const File file = open_model_file(path);
  const Header header = read_header(file);
  model.file_names.push_back(std::move(file_name));
  model.manifest.files[number] = {file.size(), header.bytes, header.sha256};
  const auto add = [&](const std::string& name, const HeaderEntry& entry) {
    if (entry.dtype) {
      const Piece all{all_of(entry.shape), numel_of(entry.shape)};
      model.manifest.tensors[name] = {
          *entry.dtype, entry.shape, true, {{all, number, entry.begin}}};
    } else {
      model.unknown_dtypes[name] = entry.code;
    }
  };
  if (indexed == nullptr) {
    for (const auto& [name, entry] : header.tensors) add(name, entry);
    return;
  }
  for (const std::string& name : *indexed) {
    const auto found = header.tensors.find(name);
    if (found == header.tensors.end())
      fail_at(path, fmt::format("it lacks {}, which the index puts there", detail::quote(name)));
    add(name, found->second);
  }
}

/// Returns what `longer` has in front of `shorter`, if that is a prefix such as "transformer.".
std::string prefix_before(const std::string& longer, const std::string& shorter) {
  if (longer.size() <= shorter.size() || !longer.ends_with(shorter)) return "";
  const std::string prefix = longer.substr(0, longer.size() - shorter.size());
  return prefix.back() == '.' || prefix.back() == '/' ? prefix : "";
}

/// Returns the share of the longer name that lies in a common beginning or a common end.
double name_likeness(std::string_view a, std::string_view b) {
  const auto longer = static_cast<double>(std::max<std::size_t>({a.size(), b.size(), 1}));
  const auto front = std::ranges::mismatch(a, b).in1 - a.begin();
  a.remove_prefix(front);
  b.remove_prefix(front);
  const auto back = std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin();
  return static_cast<double>(front + back) / longer;
}

}  // namespace

std::vector<std::string> ModelFiles::names() const {
  std::vector<std::string> all;
  all.reserve(manifest.tensors.size() + unknown_dtypes.size());
  for (const auto& [name, tensor] : manifest.tensors) all.push_back(name);
  for (const auto& [name, code] : unknown_dtypes) all.push_back(name);
  std::ranges::sort(all);
  return all;
}

ModelFiles read_model_files(const fs::path& path) {
  if (path.empty()) throw UsageError("the model's path is empty");
  const std::string name(is_model_folder(path) ? model_in_folder(path) : "");
  const fs::path file = name.empty() ? path : path / name;
  ModelFiles model;
  if (file.extension() == ".json") {
    for (const auto& [shard, names] : read_index(file))
      add_model_file(model, file.parent_path() / shard, shard, &names);
  } else {
    add_model_file(model, file, name, nullptr);
  }
  return model;
}

std::string pack_model_files(const ModelFiles& model) {
  Packer out;
  out.text(pack_manifest(model.manifest));
  for (const std::string& name : model.file_names) out.text(name);
  for (const auto& [name, code] : model.unknown_dtypes) out.text(name).text(code);
  return std::move(out.bytes);
}

ModelFiles unpack_model_files(std::string_view bytes, const fs::path& path) {
  const fs::path folder = is_model_folder(path) ? path : path.parent_path();
  Unpacker in{bytes};
  ModelFiles model{unpack_manifest(in.text())};
  for (auto& [number, file] : model.manifest.files) {
    const std::string& name = model.file_names.emplace_back(in.text());
    file.path = name.empty() ? path : folder / name;
  }
  while (!in.bytes.empty()) {
    std::string& code = model.unknown_dtypes[in.text()];
    code = in.text();
  }
  return model;
}

std::string why_missing(const ModelFiles& model, const std::string& name) {
  const std::string missing = "it holds no tensor " + detail::quote(name);
  const std::vector<std::string> names = model.names();
  for (const std::string& other : names) {
    if (const std::string prefix = prefix_before(other, name); !prefix.empty()) {
      return fmt::format(
          "{}; did you mean {}?\nhint: State().add(state, {}) gives all names that "
          "prefix",
          missing, detail::quote(other), detail::quote(prefix));
    }
  }
  // Of the names that `name` ends with, the longest is the best.
  const auto nearest = std::ranges::max_element(names, {}, [&](const std::string& other) {
    return name_likeness(name, other) + (prefix_before(name, other).empty() ? 0 : 1);
  });
  if (nearest == names.end()) return missing + ", nor any other";
  if (const std::string prefix = prefix_before(name, *nearest); !prefix.empty()) {
    return fmt::format("{}; did you mean {}, without the prefix {}?", missing,
                       detail::quote(*nearest), detail::quote(prefix));
  }
  if (name_likeness(name, *nearest) >= 0.5)
    return fmt::format("{}; did you mean {}?", missing, detail::quote(*nearest));
  return fmt::format("{}\nhint: safetensors_names() lists its names, such as {}", missing,
                     detail::quote(names.front()));
}

std::map<std::string, detail::StateEntry> entries_in_model(const ModelFiles& model,
                                                           const fs::path& path,
                                                           const State& state) {
  std::map<std::string, detail::StateEntry> held;
  for (const auto& [name, entry] : detail::entries_of(state)) {
    if (const auto found = model.unknown_dtypes.find(name); found != model.unknown_dtypes.end()) {
      fail_at(path, fmt::format("its tensor {} has the dtype {}, which Rankwise lacks",
                                detail::quote(name), detail::quote(found->second)));
    }
    if (model.manifest.tensors.contains(name)) {
      held.emplace(name, entry);
    } else if (entry.is_weight && numel_of(piece_of(entry.tensor, entry.part).part.whole) > 0) {
      fail_at(path, why_missing(model, name));
    }
  }
  return held;
}

}  // namespace rankwise::train
