// Shared tools for the helpers, which are Rankwise's functions that are built on ProcessGroup, such
// as new_group and require_same. They exchange bytes, and raise one error on all members. Core and
// train/ use them, on the rank's thread.

#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rankwise/detail/group/host_only.hpp"
#include "rankwise/trace.hpp"

namespace rankwise::detail {

/// Returns a view of the values' bytes.
template <class T>
std::string_view pack(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

/// Returns a copy of the values whose bytes pack() gave.
template <class T>
std::vector<T> unpack(std::string_view bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

/// One call of a helper. Its collectives run on the host. In errors and traces, they carry the
/// helper's name and the line of the program that called it.
struct HelperCall {
  HelperCall(std::string called, const ProcessGroup& on, CallSite at)
      : name(std::move(called)), group(host_only(on)), site(std::move(at)) {}

  /// Returns the caller's line, such as "train.cpp:88".
  std::string location() const;
  /// Throws a UsageError that names the helper, the caller's line and this rank.
  [[noreturn]] void refuse(std::string_view reason) const;
  /// Refuses a rank that the group does not have.
  void require_member(std::string_view role, int rank) const;
  /// Refuses a group that lacks some of the world's ranks.
  void require_whole_world() const;

  /// Returns a tensor over `values` that carries the helper's name.
  template <class T, std::size_t N>
  Tensor wrap(std::span<T, N> values) const {
    return Tensor::wrap(values).named(name);
  }

  /// Returns the root's bytes on every member. Only the root need know their size, which is at most
  /// kMaxObjectBytes.
  std::string broadcast(std::string_view bytes, int root) const;
  /// Returns every member's bytes on the root, and an empty list on the others. Without a root, all
  /// members get them. Sizes may differ between members, up to kMaxObjectBytes.
  std::vector<std::string> gather(std::string_view bytes, std::optional<int> root) const;
  /// Returns `all[r]` of the root on member r. The other members' `all` is ignored. Sizes may
  /// differ between members, up to kMaxObjectBytes.
  std::string scatter(std::span<const std::string_view> all, int root) const;
  std::string scatter(const std::vector<std::string>& all, int root) const {
    return scatter(std::vector<std::string_view>(all.begin(), all.end()), root);
  }

  /// Returns the root's error on every member, for all to throw. The first member to throw may end
  /// the world, so none returns before all have the error.
  Error share_error(const Error& own, int root) const;
  /// Member 0 calls `make`, and all members throw the error that it returns. The group stays
  /// usable.
  [[noreturn]] void throw_on_all_members(const std::function<MismatchError()>& make) const;

  /// Adds the group and the caller's line to a gradient sync's event, and passes it to the trace
  /// and to Config::on_event.
  void report_sync(TraceEvent event) const;

  std::string name;
  ProcessGroup group;
  CallSite site;
};

/// A collective that compares each member's `text`, which describes everything that must be equal.
/// If the texts differ, all members throw the same MismatchError, and the group stays usable.
void require_same_text(const HelperCall& call, const std::string& text, std::string subject,
                       std::string_view hint);

}  // namespace rankwise::detail
