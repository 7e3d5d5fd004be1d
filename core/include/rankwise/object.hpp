#pragma once

// Collectives on values of the host, whose sizes may differ between members.
//
// An object is a string, which arrives as a std::string; or a trivially copyable value, which
// travels as its bytes and so should hold no pointer; or anything that nlohmann_json converts to
// and from JSON. All members pass the same type.

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <optional>
#include <ranges>
#include <source_location>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "rankwise/process_group.hpp"

namespace rankwise {

struct Config;

/// Of one member's object, as it travels. More is a UsageError on all members.
constexpr std::size_t kMaxObjectBytes = std::size_t{256} << 20;

namespace detail {

// `form` says what the bytes are, and members must agree on it.
std::string broadcast_bytes(const ProcessGroup& group, std::string_view form,
                            std::string_view bytes, int root, const CallSite& site);
/// Without a root, all members get them.
std::vector<std::string> gather_bytes(const ProcessGroup& group, std::string_view form,
                                      std::string_view bytes, std::optional<int> root,
                                      const CallSite& site);
void require_same_cbor(const ProcessGroup& group, std::string_view cbor, const CallSite& site);
[[noreturn]] void refuse_object(const ProcessGroup& group, std::string_view reason,
                                const CallSite& site);

template <class T>
concept JsonObject = std::same_as<T, nlohmann::json> || std::same_as<T, nlohmann::ordered_json>;
template <class T>
concept TextObject = !JsonObject<T> && std::convertible_to<const T&, std::string_view>;
template <class T>
concept PlainObject = !TextObject<T> && std::is_trivially_copyable_v<T>;

template <class Json>
std::string to_cbor(const Json& json) {
  std::string bytes;
  Json::to_cbor(json, bytes);
  return bytes;
}

/// How objects of one type become bytes, and come back.
template <class T>
struct Codec {
  using Json = std::conditional_t<JsonObject<T>, T, nlohmann::json>;
  using Value = T;
  static_assert(std::constructible_from<Json, const T&>,
                "an object is a string, is trivially copyable, or has to_json and from_json");

  static std::string form() { return "JSON"; }
  static std::string encode(const T& value) { return to_cbor(Json(value)); }
  static T decode(const std::string& bytes) { return Json::from_cbor(bytes).template get<T>(); }
};

template <TextObject T>
struct Codec<T> {
  using Value = std::string;

  static std::string form() { return "text"; }
  static std::string_view encode(std::string_view text) { return text; }
  static std::string decode(std::string bytes) { return bytes; }
};

template <PlainObject T>
struct Codec<T> {
  using Value = T;
  static_assert(!std::is_pointer_v<T> && !std::is_array_v<T> && !std::ranges::view<T>,
                "an address means nothing to another rank; pass a std::array or a std::vector");

  static std::string form() {
    if constexpr (std::is_arithmetic_v<T>) {
      return (std::is_integral_v<T> ? "integer of " : "float of ") + size();
    } else {
      return size();
    }
  }
  static std::string size() { return std::to_string(sizeof(T)) + " bytes"; }

  static std::string encode(T value) {
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&value);
#endif
    return {reinterpret_cast<const char*>(&value), sizeof(T)};
  }
  static T decode(const std::string& bytes) {
    std::array<char, sizeof(T)> raw{};
    bytes.copy(raw.data(), raw.size());
    return std::bit_cast<T>(raw);
  }
};

template <class T>
using Received = typename Codec<T>::Value;

template <class T>
Received<T> decode(const ProcessGroup& group, std::string bytes, const CallSite& site) {
  try {
    return Codec<T>::decode(std::move(bytes));
  } catch (const nlohmann::json::exception& error) {
    refuse_object(group, error.what(), site);
  }
}

template <class T>
std::vector<Received<T>> gather_objects(const ProcessGroup& group, const T& value,
                                        std::optional<int> root, const CallSite& site) {
  std::vector<Received<T>> all;
  for (std::string& bytes :
       gather_bytes(group, Codec<T>::form(), Codec<T>::encode(value), root, site)) {
    all.push_back(decode<T>(group, std::move(bytes), site));
  }
  return all;
}

}  // namespace detail

/// The root's `value`, on every member.
template <class T>
[[nodiscard]] detail::Received<T> broadcast_object(
    const ProcessGroup& group, const T& value, int root,
    CallSite site = std::source_location::current()) {
  using Codec = detail::Codec<T>;
  using Bytes = decltype(Codec::encode(value));
  const Bytes own = group.rank() == root ? Codec::encode(value) : Bytes();
  return detail::decode<T>(group, detail::broadcast_bytes(group, Codec::form(), own, root, site),
                           site);
}

/// All members' `value` in their order, on the root only.
template <class T>
std::optional<std::vector<detail::Received<T>>> gather_object(
    const ProcessGroup& group, const T& value, int root,
    CallSite site = std::source_location::current()) {
  auto all = detail::gather_objects(group, value, root, site);
  if (group.rank() != root) return std::nullopt;
  return all;
}

/// All members' `value` in their order.
template <class T>
[[nodiscard]] std::vector<detail::Received<T>> allgather_object(
    const ProcessGroup& group, const T& value, CallSite site = std::source_location::current()) {
  return detail::gather_objects(group, value, std::nullopt, site);
}

/// Collective: checks that all members hold the same object. If not, it throws one MismatchError on
/// all of them, which names the ranks and the keys that differ from the most common object. The
/// group stays usable.
///
/// The order of keys does not count, and 1 differs from 1.0. A value that has no to_json is
/// compared by its bytes.
template <class T>
  requires(!std::derived_from<T, Tensor> && !std::derived_from<T, Config>)
void require_same(const ProcessGroup& group, const T& object,
                  CallSite site = std::source_location::current()) {
  nlohmann::json json;
  if constexpr (detail::TextObject<T>) {
    json = std::string(std::string_view(object));
  } else if constexpr (std::constructible_from<nlohmann::json, const T&>) {
    json = nlohmann::json(object);
  } else {
#if !__has_builtin(__builtin_clear_padding)
    static_assert(std::has_unique_object_representations_v<T>,
                  "this compiler cannot tell the value from its padding; give it a to_json");
#endif
    const std::string bytes = detail::Codec<T>::encode(object);
    json = nlohmann::json::binary({bytes.begin(), bytes.end()});
  }
  detail::require_same_cbor(group, detail::to_cbor(json), site);
}

/// The same for the keys of Config::to_json(), apart from `rank`.
void require_same(const ProcessGroup& group, const Config& config,
                  CallSite site = std::source_location::current());

}  // namespace rankwise
