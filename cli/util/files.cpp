// Implements the tool's file access. It reads with the library's reader of config files, so it
// accepts the same text encodings.

#include "util/files.hpp"

#include <fmt/format.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "rankwise/detail/util/text_file.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::cli {

std::string read_file(const std::string& file, std::size_t limit) {
  try {
    return detail::as_utf8(detail::read_bytes(file, limit));
  } catch (const ConfigError& error) {
    throw UsageError(fmt::format("{}: {}", file, error.what()));
  }
}

Config load_config(const std::string& file, std::optional<int> ranks) {
  Config config = file.empty() ? Config() : Config::load(file);
  if (ranks && config.world_size && ranks != config.world_size) {
    throw ConfigError(
        fmt::format("-n is {}, but \"world_size\" in {} is {}", *ranks, file, *config.world_size));
  }
  if (ranks) config.world_size = ranks;
  return config;
}

void write_file(const std::string& file, std::string_view text) {
  std::ofstream stream(file, std::ios::binary);
  if (stream << text && stream.flush()) return;
  throw UsageError(
      fmt::format("{}: cannot write it: {}", file, std::generic_category().message(errno)));
}

void require_no_overwrite(const std::string& output, const std::vector<std::string>& others) {
  for (const std::string& other : others) {
    std::error_code absent;
    if (!output.empty() && (output == other || std::filesystem::equivalent(output, other, absent)))
      throw UsageError(fmt::format("{}: it would be overwritten; name another output", other));
  }
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    throw std::system_error(errno, std::generic_category(), "stdout");
}

void print_note(std::string_view text) {
  std::fputs(fmt::format("rankwise: {}\n", text).c_str(), stderr);
}

}  // namespace rankwise::cli
