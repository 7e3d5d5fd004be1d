// Splits text into lines and words, and parses numbers, for any subcommand of `rankwise`.
// The returned views point into the caller's text.

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise::cli {

constexpr std::size_t kMaxLineLength = std::size_t{1} << 20;
constexpr std::size_t kMaxLines = 4'000'000;

inline bool is_blank(char c) { return c == ' ' || c == '\t'; }

/// Returns the lines, including the empty ones. A line ends with LF, CRLF or CR. Throws a
/// UsageError if the text exceeds one of the limits above.
std::vector<std::string_view> lines_of(std::string_view text);
/// Returns the words that blanks separate. None of them is empty.
std::vector<std::string_view> words_of(std::string_view text);
/// Returns the ASCII letters and digits of a name in lower case, so that "Time (us)" and "time_us"
/// compare equal.
std::string letters_and_digits_of(std::string_view text);
/// Parses a finite number. Returns nothing if `text` holds anything else, even a blank.
std::optional<double> parse_number(std::string_view text);

}  // namespace rankwise::cli
