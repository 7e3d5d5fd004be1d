#pragma once

// Reading the JSON that people write. Each error is a ConfigError.

#include <fmt/format.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "rankwise/errors.hpp"

namespace rankwise::detail {

std::string read_json_file(const std::filesystem::path& file);
/// Allows comments, keeps the order of keys, and refuses repeated ones.
nlohmann::ordered_json parse_json(std::string_view text);
/// Bytes that are not UTF-8 become the replacement character.
std::string dump_json(const nlohmann::ordered_json& json, int indent = -1);

/// A JSON value, with the path of keys that leads to it.
class JsonValue {
 public:
  JsonValue(const nlohmann::ordered_json& json, std::string path)
      : json_(json), path_(std::move(path)) {}

  using Readers = std::map<std::string, std::function<void(const JsonValue&)>>;

  /// Hands each member of an object to the reader for its key.
  void read_object(const Readers& readers) const;
  std::optional<JsonValue> find(const std::string& key) const;
  void require_key(const std::string& key) const;
  std::vector<JsonValue> list() const;
  /// Of an object whose keys are the user's own, in their order.
  std::vector<std::pair<std::string, JsonValue>> members() const;

  bool is_text() const { return json_.is_string(); }
  /// The index of this text among `choices`.
  std::size_t choice(std::span<const std::string_view> choices) const;
  double number() const;
  std::string text() const;
  bool boolean() const;
  std::chrono::nanoseconds duration() const;
  double bandwidth() const;
  std::int64_t bytes() const;

  template <class Integer>
  Integer whole_number(Integer least, Integer most) const {
    const auto fits = [&](auto number) {
      return std::cmp_greater_equal(number, least) && std::cmp_less_equal(number, most);
    };
    if (json_.is_number_unsigned()
            ? !fits(json_.get<std::uint64_t>())
            : !json_.is_number_integer() || !fits(json_.get<std::int64_t>())) {
      refuse(fmt::format("a whole number from {} to {}, without quotes or a point", least, most));
    }
    return json_.get<Integer>();
  }

  [[noreturn]] void refuse(std::string_view what_fits) const;

 private:
  std::optional<double> quantity(std::optional<double> (*parse)(std::string_view)) const;
  std::string path_to(const std::string& key) const;

  const nlohmann::ordered_json& json_;
  std::string path_;
};

}  // namespace rankwise::detail
