// Scope guards, which any layer may use for clean-up that must also run when an exception is
// thrown.
#pragma once

#include <utility>

namespace rankwise::detail {

/// Calls a function when its scope ends, whether normally or by an exception. The function must
/// not throw.
template <class Function>
class ScopeExit {
 public:
  explicit ScopeExit(Function function) : function_(std::move(function)) {}
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;
  ~ScopeExit() { function_(); }

 private:
  Function function_;
};

/// Gives a variable a value, and restores the old one when its scope ends.
template <class T>
class ScopedValue {
 public:
  ScopedValue(T& variable, T value)
      : variable_(variable), old_(std::exchange(variable, std::move(value))) {}
  ScopedValue(const ScopedValue&) = delete;
  ScopedValue& operator=(const ScopedValue&) = delete;
  ~ScopedValue() { variable_ = std::move(old_); }

 private:
  T& variable_;
  T old_;
};

}  // namespace rankwise::detail
