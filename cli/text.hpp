#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise::cli {

/// The pieces between separators, empty ones too.
std::vector<std::string_view> split(std::string_view text, char separator);
/// The pieces between blanks.
std::vector<std::string_view> words_of(std::string_view text);
/// A finite number with nothing around it.
std::optional<double> parse_number(std::string_view text);

/// With three digits: "1.25 ms", "64.0 MiB".
std::string time_text(double seconds);
std::string bytes_text(double bytes);

/// Users' text, without the control characters that would act on a terminal or break XML.
std::string printable(std::string_view text);
std::string xml_text(std::string_view text);

/// Lines of aligned cells. `alignment` has a '<' or a '>' for each column.
std::string table_text(const std::vector<std::vector<std::string>>& rows,
                       std::string_view alignment);

/// These throw a UsageError that names the file.
std::string read_file(const std::string& file, std::size_t limit);
void write_file(const std::string& file, std::string_view text);
/// Throws if standard output does not take it.
void print(std::string_view text);

}  // namespace rankwise::cli
