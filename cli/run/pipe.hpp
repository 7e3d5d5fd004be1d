// A pipe that owns both of its ends. Only cli/run uses it.

#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "rankwise/detail/util/descriptor.hpp"

namespace rankwise::cli {

struct Pipe {
  detail::Descriptor read_end;
  detail::Descriptor write_end;
};

/// `flags` are those of pipe2(), besides O_CLOEXEC. If it fails, the error has the text `failure`.
inline Pipe make_pipe(int flags, const char* failure) {
  std::array ends{-1, -1};
  const int result = pipe2(ends.data(), O_CLOEXEC | flags);
  return {{result < 0 ? result : ends[0], failure}, {ends[1], failure}};
}

}  // namespace rankwise::cli
