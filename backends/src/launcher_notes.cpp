// Implements launcher_notes.hpp.

#include "launcher_notes.hpp"

#include "rankwise/detail/config/launcher.hpp"
#include "rankwise/detail/util/units.hpp"

namespace rankwise::detail {

void announce_fixed_world() {
  if (const std::optional<std::string> process = process_environment(kProcessVariable))
    append_to_launcher_file(kMembershipFileVariable, "fixed " + *process + '\n');
}

void blame_this_process() {
  if (const auto process = parse_integer(process_environment(kProcessVariable).value_or("")))
    blame_process(static_cast<int>(*process));
}

}  // namespace rankwise::detail
