#include "json_text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <span>
#include <vector>

#include "rankwise/detail/text.hpp"
#include "rankwise/detail/text_file.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::detail {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::size_t kMaxDepth = 32;
constexpr std::size_t kMaxKeys = 256;  // Keeping their order takes quadratic time.

/// The length of the comment with which `rest` begins. One without an end is the parser's to find.
std::size_t comment_length(std::string_view rest) {
  if (rest.starts_with("//") || rest.starts_with('#'))
    return std::min(rest.find_first_of("\r\n"), rest.size());
  const std::size_t end = rest.starts_with("/*") ? rest.find("*/", 2) : std::string_view::npos;
  return end == std::string_view::npos ? 0 : end + 2;
}

/// Turns comments and trailing commas into blanks, which keeps the lines and columns of errors.
void blank_out_extras(std::string& text) {
  char before = '[';      // The last character that counts.
  char* comma = nullptr;  // That one, if it is a comma after a value.
  for (std::size_t at = 0; at < text.size(); ++at) {
    for (char& c : std::span(text).subspan(at, comment_length(std::string_view(text).substr(at))))
      c = c == '\n' ? c : ' ';
    const char c = text[at];
    if (c == '/') return;
    if (c == ' ' || c == '\t' || c == '\r' || c == '\n') continue;
    if (comma != nullptr && (c == '}' || c == ']')) *comma = ' ';
    comma = c == ',' && before != '[' && before != '{' ? &text[at] : nullptr;
    before = c;
    if (c != '"') continue;
    for (++at; at < text.size() && text[at] != '"';) at += text[at] == '\\' ? 2 : 1;
  }
}

/// Follows the parser, to stop it at a limit or a repeated key.
class Nesting {
 public:
  bool operator()(int /*depth*/, Json::parse_event_t event, const Json& parsed) {
    using enum Json::parse_event_t;
    if (event == key) note_key(parsed.get<std::string>());
    if (event == object_end || event == array_end) levels_.pop_back();
    if (event == object_start || event == array_start) {
      if (levels_.size() == kMaxDepth)
        throw ConfigError(fmt::format("a config nests at most {} deep", kMaxDepth));
      levels_.emplace_back();
    } else if (event != key && !levels_.empty()) {
      ++levels_.back().values;
    }
    return true;
  }

 private:
  struct Level {
    std::set<std::string> keys;  // None in a list.
    std::string key;
    std::size_t values = 0;
  };

  void note_key(const std::string& name) {
    Level& level = levels_.back();
    if (!level.keys.insert(level.key = name).second)
      throw ConfigError(fmt::format("the key {} stands twice", shorten(quote(path()), 80)));
    if (level.keys.size() > kMaxKeys)
      throw ConfigError(fmt::format("an object has at most {} keys", kMaxKeys));
  }

  std::string path() const {
    std::string text;
    for (const auto& [keys, key, values] : levels_)
      text += keys.empty() ? fmt::format("[{}]", values) : (text.empty() ? "" : ".") + key;
    return text;
  }

  std::vector<Level> levels_;
};

}  // namespace

Json parse_json(std::string_view bytes) {
  if (bytes.size() > kMaxJsonBytes) throw ConfigError("a config is at most 1 MiB");
  std::string text = as_utf8(std::string(bytes));
  // The parser would take a NUL for the end of the text, and drop the rest in silence.
  if (text.find('\0') != std::string::npos)
    throw ConfigError("the config holds a NUL byte; save it as UTF-8 text");
  blank_out_extras(text);
  try {
    return Json::parse(text, Nesting(), /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    const std::string what = error.what();  // "[json.exception.parse_error.101] parse error at..."
    throw ConfigError("not valid JSON: " + shorten(what.substr(what.find(' ') + 1), 300));
  }
}

std::string dump_json(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace rankwise::detail
