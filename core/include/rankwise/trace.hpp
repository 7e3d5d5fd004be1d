#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace rankwise {

class ProcessGroup;

namespace detail {
class Rank;
}

/// Something that took time on one rank, as the trace and Config::on_event get it.
struct TraceEvent {
  enum class Kind {
    Call,     ///< From its making to its end, whether or not the rank waited for it.
    Wait,     ///< The rank was blocked on a call.
    Compute,  ///< An elapse(), on the simulator.
    Span,     ///< The life of a Span.
    /// A training step's reductions, from the start of the first to the end of the last.
    GradientSync,
  };

  Kind kind = Kind::Call;
  /// A call's method, also in a wait for it; "compute"; or the span's name.
  std::string name;
  int rank = 0;  ///< In the world, as `peer` is.
  int world_size = 0;
  std::chrono::nanoseconds time{};  ///< Its start, by ProcessGroup::now().
  std::chrono::nanoseconds duration{};

  // The rest is for calls. A gradient sync has its step, group, bytes, algorithm, file and line.
  std::int64_t step = 0;
  /// The first part of the duration, before its data moved: for its partners, or for earlier calls.
  std::chrono::nanoseconds waiting{};
  std::uint64_t number = 0;  ///< As in errors.
  std::string group;         ///< Its name.
  int group_size = 0;
  std::optional<int> peer;  ///< Of a transfer.
  std::string tensor;       ///< Its name.
  std::int64_t bytes = 0;   ///< Of this rank's larger tensor.
  std::string algorithm;    ///< Empty if the backend does not say.
  std::string file;         ///< Of the call site, without its folders.
  int line = 0;
  bool failed = false;  ///< It ended with the world's error.
};

/// Names the time for which it lives: `const Span span(world, "forward");`. Like a call, it is the
/// business of one of the rank's threads at a time.
class Span {
 public:
  Span(const ProcessGroup& group, std::string_view name);
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span();

 private:
  std::shared_ptr<detail::Rank> rank_;  // Null if nobody listens.
  std::string name_;
  std::chrono::nanoseconds start_{};
};

}  // namespace rankwise
