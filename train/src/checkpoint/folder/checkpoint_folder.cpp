// Implements the naming and listing of checkpoints. The names "SERIAL-step-STEP" and "partial-"
// with 16 hexadecimal digits are part of the format on disk.

#include "checkpoint/folder/checkpoint_folder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "checkpoint/format/manifest.hpp"

namespace rankwise::train {
namespace {

constexpr std::string_view kTempPrefix = "partial-";
constexpr std::string_view kStepInfix = "-step-";

/// Parses the name of a checkpoint's folder. Returns nothing unless the name is exactly what
/// committed_name() would write.
std::optional<CommittedCheckpoint> parse_committed(const fs::path& path) {
  const std::string name = path.filename();
  const std::size_t infix = name.find(kStepInfix);
  // This rejects a name without the infix, and a serial so long that the next one might overflow.
  if (infix > 18) return std::nullopt;
  CommittedCheckpoint committed{-1, -1, path};
  std::from_chars(name.data(), name.data() + infix, committed.serial);
  std::from_chars(name.data() + infix + kStepInfix.size(), name.data() + name.size(),
                  committed.step);
  if (std::min(committed.serial, committed.step) < 0 ||
      name != committed_name(committed.serial, committed.step))
    return std::nullopt;
  return committed;
}

}  // namespace

std::string committed_name(std::int64_t serial, std::int64_t step) {
  return fmt::format("{:06}{}{}", serial, kStepInfix, step);
}

bool is_committed_name(const fs::path& path) { return parse_committed(path).has_value(); }

std::vector<CommittedCheckpoint> list_committed(const fs::path& folder) {
  std::vector<CommittedCheckpoint> all;
  for (const fs::path& path : folder_entries(folder)) {
    if (std::optional<CommittedCheckpoint> committed = parse_committed(path))
      all.push_back(std::move(*committed));
  }
  std::ranges::sort(all, {},
                    [](const CommittedCheckpoint& one) { return std::pair(one.serial, one.step); });
  return all;
}

// If the user named one checkpoint by mistake, reporting none would silently restart the run.
void require_no_checkpoint(const fs::path& folder) {
  if (is_checkpoint(folder))
    fail_at(folder, "it is one checkpoint; name the folder that holds it, or use load()");
}

fs::path new_temp_path(const fs::path& folder) {
  return folder / (std::string(kTempPrefix) + random_suffix());
}

bool is_temp_name(std::string_view name, std::string_view stem) {
  if (!name.starts_with(stem)) return false;
  name.remove_prefix(stem.size());
  return name.starts_with(kTempPrefix) && name.size() == kTempPrefix.size() + 16 &&
         name.find_first_not_of("0123456789abcdef", kTempPrefix.size()) == std::string::npos;
}

fs::path create_temp_folder(const fs::path& folder) {
  fs::path temp_folder = new_temp_path(folder);
  std::error_code error;
  fs::create_directory(temp_folder, error);
  require_success(temp_folder, "create", error);
  return temp_folder;
}

void remove_temp(const fs::path& temp_folder) noexcept {
  std::error_code ignored;  // The next run tries again.
  fs::remove_all(temp_folder, ignored);
}

void remove_temp_folders(const fs::path& folder) {
  for (const fs::path& path : folder_entries(folder)) {
    if (is_temp_name(path.filename().string())) remove_temp(path);
  }
}

}  // namespace rankwise::train
