// Separates the lines of nccl-tests from NCCL's debug lines, with which they share a log. Only
// nccl_log.cpp uses it.

#pragma once

#include <functional>
#include <string_view>
#include <vector>

namespace rankwise::cli {

using Words = std::vector<std::string_view>;

/// Returns the position of the type column if the words are a row of timings, and the end
/// otherwise. A launcher may have put its label for the rank before the row.
Words::const_iterator type_in_row(const Words& words);

/// Calls `read` with the words of each line that is not one of NCCL's debug lines. Such a line may
/// begin in the middle of a row. The row then continues on a later line, and its pieces are joined
/// again here.
void for_each_own_line(const std::vector<std::string_view>& lines,
                       const std::function<void(const Words&)>& read);

}  // namespace rankwise::cli
