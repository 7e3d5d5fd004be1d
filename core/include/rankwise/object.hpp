#pragma once

// Collectives on values of the host, whose sizes may differ between members.
//
// An object is a string, which arrives as a std::string; or anything that nlohmann_json converts to
// and from JSON; or a trivially copyable value or a vector of them, which travels as its bytes and
// so should hold no pointer. All members pass the same type.

#include <concepts>
#include <cstddef>
#include <functional>
#include <optional>
#include <source_location>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "rankwise/config.hpp"
#include "rankwise/object_codec.hpp"
#include "rankwise/process_group.hpp"

namespace rankwise {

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
[[noreturn]] void refuse_object(std::string_view function, const ProcessGroup& group,
                                std::string_view reason, const CallSite& site);

/// One member's object, for require_same.
struct Replica {
  std::string bytes;
  bool is_cbor;
  /// If set: whether other bytes stand for an equal value.
  std::function<bool(std::string_view)> equals;
};
void require_same_replica(const ProcessGroup& group, const Replica& replica, const CallSite& site);

template <class T>
Received<T> decode(std::string_view function, const ProcessGroup& group, std::string_view bytes,
                   const CallSite& site) {
  try {
    return Codec<T>::decode(bytes);
  } catch (const nlohmann::json::exception& error) {
    refuse_object(function, group, error.what(), site);
  }
}

template <class T>
std::vector<Received<T>> gather_objects(const ProcessGroup& group, const T& value,
                                        std::optional<int> root, const CallSite& site) {
  std::vector<Received<T>> all;
  for (const std::string& bytes :
       gather_bytes(group, Codec<T>::form(), Codec<T>::encode(value), root, site)) {
    all.push_back(decode<T>(root ? "gather_object" : "allgather_object", group, bytes, site));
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
  return detail::decode<T>("broadcast_object", group,
                           detail::broadcast_bytes(group, Codec::form(), own, root, site), site);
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
/// Objects are the same if their JSON is, or without a to_json their bytes; or else if their own ==
/// says so. In JSON the order of keys does not count, and 1 differs from 1.0.
template <class T>
  requires(!std::derived_from<T, Tensor> && !std::derived_from<T, Config>)
void require_same(const ProcessGroup& group, const T& object,
                  CallSite site = std::source_location::current()) {
  if constexpr (detail::TextObject<T> || std::same_as<T, nlohmann::ordered_json>) {
    using Held = std::conditional_t<detail::TextObject<T>, std::string_view, const T&>;
    require_same(group, nlohmann::json(Held(object)), std::move(site));
  } else {
    using Codec = std::conditional_t<detail::WritesJson<T>, detail::JsonCodec<T>, detail::Codec<T>>;
    detail::Replica replica{Codec::encode(object), detail::WritesJson<T>, nullptr};
    constexpr bool kReads = !detail::WritesJson<T> || detail::ReadsJson<T>;
    if constexpr (!detail::JsonObject<T> && kReads && detail::kHasEquality<T>) {
      replica.equals = [&](std::string_view bytes) { return Codec::decode(bytes) == object; };
    } else {
#if !__has_builtin(__builtin_clear_padding)
      static_assert(
          detail::WritesJson<T> || std::has_unique_object_representations_v<T>,
          "this compiler cannot tell the value from its padding; give it a to_json or ==");
#endif
    }
    detail::require_same_replica(group, replica, site);
  }
}

/// The same for the keys of Config::to_json(), apart from `rank`.
void require_same(const ProcessGroup& group, const Config& config,
                  CallSite site = std::source_location::current());

}  // namespace rankwise
