#pragma once

#include <concepts>
#include <memory>
#include <source_location>
#include <string>
#include <string_view>

namespace rankwise {

/// The line that made a call, for error messages. A helper takes one as its last parameter, with
/// the default `std::source_location::current()`, and passes it on.
class CallSite {
 public:
  /// No line: an empty file, and 0.
  CallSite() = default;
  CallSite(std::source_location location)
      : file_(location.file_name()), line_(static_cast<int>(location.line())) {}
  /// For callers in other languages. A template, so that a list of row counts such as `{0, 2}` is
  /// no null pointer and line.
  template <std::convertible_to<std::string> File>
  CallSite(const File& file, int line)
      : owned_(std::make_shared<const std::string>(file)), file_(*owned_), line_(line) {}

  /// As it was given. Errors show it without its folders.
  std::string_view file() const { return file_; }
  int line() const { return line_; }

 private:
  std::shared_ptr<const std::string> owned_;
  std::string_view file_;
  int line_ = 0;
};

}  // namespace rankwise
