// The process's handlers of the signals that ask it to save and end. Only preemption.cpp uses them.
// Any thread may call these functions.

#pragma once

#include <cstdint>
#include <span>

namespace rankwise::detail {

/// The signals are handled while any of these objects lives. The last one puts back what the
/// program had, unless the program has set a handler of its own meanwhile.
class PreemptionSignals {
 public:
  /// Throws a UsageError, and changes nothing, if one of `more_signals` is unfit.
  explicit PreemptionSignals(std::span<const int> more_signals = {});
  PreemptionSignals(const PreemptionSignals&) = delete;
  PreemptionSignals& operator=(const PreemptionSignals&) = delete;
  ~PreemptionSignals();

  /// Returns the latest signal, or 0 if all signals were answered before this object was made.
  int pending() const;
  /// Says that the signals so far have led to a save. Worlds that run now still see them, and later
  /// ones do not.
  static void mark_answered();
  /// Leaves the handlers in place until the process ends, even while exit() runs.
  static void keep_handlers();

 private:
  std::uint32_t answered_at_start_;
};

}  // namespace rankwise::detail
