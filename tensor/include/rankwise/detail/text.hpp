#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace rankwise::detail {

/// Users' text in double quotes, with control characters escaped.
std::string quote(std::string_view text);
/// Cuts long text between two characters, so that one huge value cannot bury a message.
std::string shorten(std::string text, std::size_t limit);

}  // namespace rankwise::detail
