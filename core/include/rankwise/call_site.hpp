#pragma once

#include <memory>
#include <source_location>
#include <string>
#include <string_view>
#include <utility>

namespace rankwise {

/// The line that made a call, for error messages. A helper takes one as its last parameter, with
/// the default `std::source_location::current()`, and passes it on.
class CallSite {
 public:
  CallSite() = default;
  CallSite(std::source_location location)
      : file_(location.file_name()), line_(static_cast<int>(location.line())) {}
  CallSite(std::string file, int line)
      : owned_(std::make_shared<const std::string>(std::move(file))), file_(*owned_), line_(line) {}

  std::string_view file() const { return file_; }
  int line() const { return line_; }

 private:
  std::shared_ptr<const std::string> owned_;
  std::string_view file_;
  int line_ = 0;
};

}  // namespace rankwise
