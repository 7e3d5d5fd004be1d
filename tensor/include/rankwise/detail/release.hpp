#pragma once

#include "rankwise/errors.hpp"

namespace rankwise::detail {

/// For deleters. CUDA refuses to free anything after a kernel's fault, which calls report, and once
/// the process is exiting.
template <class Release>
void release_quietly(Release release) {
  try {
    release();
  } catch (const BackendError&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace rankwise::detail
