// Linked into a program that knows nothing of the double, this puts it in place before main().

#include "double.hpp"

namespace {

[[gnu::constructor]] void install_double() { rankwise::test::gpus::install(); }

}  // namespace
