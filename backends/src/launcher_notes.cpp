// Implements launcher_notes.hpp. Each note is short, so its stream makes only one write.

#include "launcher_notes.hpp"

#include <fstream>

#include "rankwise/detail/config/launcher.hpp"
#include "rankwise/detail/util/units.hpp"

namespace rankwise::detail {

void announce_fixed_world() {
  const std::optional<std::string> file = process_environment(kMembershipFileVariable);
  const std::optional<std::string> process = process_environment(kProcessVariable);
  if (file && process) std::ofstream(*file, std::ios::app) << "fixed " << *process << '\n';
}

void blame_this_process() {
  const std::optional<std::string> file = process_environment(kBlameVariable);
  const auto process = parse_integer(process_environment(kProcessVariable).value_or(""));
  if (!file || !process) return;
  const auto number = static_cast<int>(*process);
  std::ofstream(*file, std::ios::app).write(reinterpret_cast<const char*>(&number), sizeof(number));
}

}  // namespace rankwise::detail
