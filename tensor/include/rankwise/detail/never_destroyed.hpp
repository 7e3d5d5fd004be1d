// Holds the state that belongs to the whole process. Every layer may use it, from any thread.

#pragma once

namespace rankwise::detail {

template <class T>
T& never_destroyed();

template <class T>
inline T* const kMadeAtStart = &never_destroyed<T>();

/// Returns the process's one object of the type T. It is never destroyed, because exit handlers and
/// a program's static objects may still use it.
///
/// It is made before main(), so its constructor must be cheap. If a rank made it, a program that is
/// built with ThreadSanitizer would report a false race with the next rank that uses it. The
/// sanitizer cannot see the guard of a static variable in a library that was built without it.
template <class T>
T& never_destroyed() {
  static T* const object = new T();
  static_cast<void>(&kMadeAtStart<T>);  // Naming the variable instantiates it.
  return *object;
}

}  // namespace rankwise::detail
