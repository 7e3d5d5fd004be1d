// Formats the document of `--json`, for any subcommand of `rankwise`.

#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace rankwise::cli {

/// JSON whose keys keep the order in which they were added.
using JsonOutput = nlohmann::ordered_json;

/// Returns the text of the document. A number that is not finite becomes null, and bytes that
/// are not valid UTF-8 become the replacement character.
inline std::string json_text(const JsonOutput& document) {
  return document.dump(2, ' ', false, JsonOutput::error_handler_t::replace) + "\n";
}

}  // namespace rankwise::cli
