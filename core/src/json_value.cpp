#include "json_value.hpp"

#include <fmt/ranges.h>

#include <cerrno>
#include <cmath>
#include <fstream>
#include <set>
#include <system_error>

#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/units.hpp"

namespace rankwise::detail {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::size_t kMaxBytes = 1 << 20;
constexpr int kMaxDepth = 32;
constexpr std::size_t kMaxKeys = 256;  // Keeping their order takes quadratic time.

}  // namespace

// Reads one byte past the limit at most, so that an endless file is refused quickly too.
std::string read_json_file(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string text(kMaxBytes + 1, '\0');
  stream.read(text.data(), std::ssize(text));
  if (!stream.is_open() || stream.bad()) {
    throw ConfigError("cannot read it: " + std::generic_category().message(errno));
  }
  text.resize(stream.gcount());
  return text;
}

Json parse_json(std::string_view text) {
  if (text.size() > kMaxBytes) throw ConfigError("a config is at most 1 MiB");
  // The parser would take a NUL for the end of the text, and drop the rest in silence.
  if (text.find('\0') != std::string_view::npos) {
    throw ConfigError("the config holds a NUL byte; save it as UTF-8 text");
  }
  std::vector<std::set<std::string>> keys;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > kMaxDepth) {
      throw ConfigError(fmt::format("a config nests at most {} deep", kMaxDepth));
    }
    if (event == Json::parse_event_t::object_start) keys.emplace_back();
    if (event == Json::parse_event_t::object_end) keys.pop_back();
    if (event == Json::parse_event_t::key &&
        !keys.back().insert(parsed.get<std::string>()).second) {
      throw ConfigError(fmt::format("the key {} stands twice", shorten(parsed.dump(), 80)));
    }
    if (!keys.empty() && keys.back().size() > kMaxKeys)
      throw ConfigError(fmt::format("an object has at most {} keys", kMaxKeys));
    return true;
  };
  try {
    return Json::parse(text, watch, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    const std::string what = error.what();  // "[json.exception.parse_error.101] parse error at..."
    throw ConfigError("not valid JSON: " + shorten(what.substr(what.find(' ') + 1), 300));
  }
}

std::string dump_json(const nlohmann::ordered_json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void JsonValue::read_object(const Readers& readers) const {
  for (const auto& [key, value] : members()) {
    const auto reader = readers.find(key);
    if (reader == readers.end()) {
      std::vector<std::string> known;
      for (const auto& entry : readers) known.push_back(entry.first);
      throw ConfigError(fmt::format("unknown key {}; the keys here are {}",
                                    shorten(quote(value.path_), 80), fmt::join(known, ", ")));
    }
    reader->second(value);
  }
}

std::vector<std::pair<std::string, JsonValue>> JsonValue::members() const {
  if (!json_.is_object()) refuse("an object");
  std::vector<std::pair<std::string, JsonValue>> members;
  for (const auto& item : json_.items())
    members.emplace_back(item.key(), JsonValue(item.value(), path_to(item.key())));
  return members;
}

std::vector<JsonValue> JsonValue::list() const {
  if (!json_.is_array()) refuse("a list");
  std::vector<JsonValue> items;
  for (const Json& item : json_)
    items.emplace_back(item, fmt::format("{}[{}]", path_, items.size()));
  return items;
}

void JsonValue::require_key(const std::string& key) const {
  if (!json_.contains(key)) refuse(fmt::format("an object with the key {}", quote(key)));
}

std::size_t JsonValue::choice(std::span<const std::string_view> choices) const {
  const auto found = std::ranges::find(choices, json_.is_string() ? text() : "");
  if (found == choices.end()) refuse(fmt::format("one of {}", fmt::join(choices, ", ")));
  return found - choices.begin();
}

double JsonValue::number() const {
  if (!json_.is_number()) refuse("a number");
  return json_.get<double>();
}

std::string JsonValue::text() const {
  if (!json_.is_string()) refuse("a text");
  const auto& text = json_.get_ref<const std::string&>();
  if (text.empty() || text.size() > 1024) refuse("a text of 1 to 1024 bytes");
  return text;
}

bool JsonValue::boolean() const {
  if (!json_.is_boolean()) refuse("true or false");
  return json_.get<bool>();
}

std::chrono::nanoseconds JsonValue::duration() const {
  const auto seconds = quantity(detail::parse_seconds);
  if (!seconds) refuse(R"(seconds, or a text such as "500ms" (ns, us, ms, s, min or h))");
  if (std::abs(*seconds) > 1e9) refuse("shorter than 30 years");
  return std::chrono::nanoseconds(std::llround(*seconds * 1e9));
}

double JsonValue::bandwidth() const {
  const auto bytes = quantity(detail::parse_bandwidth);
  if (!bytes) refuse(R"(bytes a second, or a text such as "400Gb/s" or "50GB/s")");
  return *bytes;
}

std::optional<double> JsonValue::quantity(std::optional<double> (*parse)(std::string_view)) const {
  if (json_.is_number()) return json_.get<double>();
  return json_.is_string() ? parse(json_.get_ref<const std::string&>()) : std::nullopt;
}

void JsonValue::refuse(std::string_view what_fits) const {
  throw ConfigError(fmt::format("{} is {}, but must be {}",
                                path_.empty() ? "the config" : quote(path_),
                                shorten(json_.dump(), 80), what_fits));
}

std::int64_t JsonValue::bytes() const {
  const auto count = is_text()                    ? parse_bytes(text())
                     : json_.is_number_unsigned() ? parse_bytes(json_.dump())
                                                  : std::nullopt;
  if (!count) refuse(R"(a count of bytes, or a text such as "64MiB")");
  return *count;
}

std::optional<JsonValue> JsonValue::find(const std::string& key) const {
  if (!json_.contains(key)) return std::nullopt;
  return JsonValue(json_[key], path_to(key));
}

std::string JsonValue::path_to(const std::string& key) const {
  return path_.empty() ? key : path_ + "." + key;
}

}  // namespace rankwise::detail
