// This is the only source that knows where the clone is, so ccache can share the tests' objects.
#include "source_tree.hpp"

namespace rankwise::test {

std::string source_path(const std::string& relative) { return RANKWISE_SOURCE_DIR "/" + relative; }

}  // namespace rankwise::test
