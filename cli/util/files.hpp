// Reads and writes whole files and the standard streams, for any subcommand of `rankwise`. Its
// errors name the file.

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/config.hpp"

namespace rankwise::cli {

/// Returns the file's text as UTF-8. Refuses a file of more than `limit` bytes.
std::string read_file(const std::string& file, std::size_t limit);
/// Returns the config in `file`, or the default one if `file` is empty. `ranks` is the value of the
/// option -n. It becomes the world's size, and a file that states another size is refused.
Config load_config(const std::string& file, std::optional<int> ranks);
void write_file(const std::string& file, std::string_view text);
/// Throws if `output` is the same file as one of the `others`. An empty `output` always passes.
void require_no_overwrite(const std::string& output, const std::vector<std::string>& others);
/// Writes to standard output, and flushes it.
void print(std::string_view text);
/// Writes "rankwise: " and the text to standard error, as one line in one write.
void print_note(std::string_view text);

}  // namespace rankwise::cli
