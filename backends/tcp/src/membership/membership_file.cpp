// This file implements membership_file.hpp.

#include "rankwise/detail/membership_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <sstream>

#include "membership/wire.hpp"
#include "rankwise/detail/config/launcher.hpp"
#include "rankwise/detail/config/launcher_files.hpp"
#include "rankwise/detail/util/units.hpp"

namespace rankwise::tcp {

MembershipFile::MembershipFile()
    : path_(detail::process_environment(detail::kMembershipFileVariable)),
      process_(static_cast<int>(
          detail::parse_integer(detail::process_environment(detail::kProcessVariable).value_or(""))
              .value_or(-1))) {}

std::vector<int> MembershipFile::read_deaths() const {
  std::vector<int> processes;
  for (const std::vector<int>& line : read("died"))
    processes.insert(processes.end(), line.begin(), line.end());
  return processes;
}

void MembershipFile::write_fixed() const {
  if (process_ >= 0) append(fmt::format("fixed {}", process_));
}

void MembershipFile::write_members(const detail::View& view) const {
  std::string line = "members";
  for (const detail::Peer& member : view.members)
    line += fmt::format(" {}", MemberAddress::parse(member.address).process);
  append(line);
}

void MembershipFile::write_end(bool founder) const {
  const std::vector<std::vector<int>> generations = read("members");
  if (generations.empty() ? founder : std::ranges::count(generations.back(), process_) > 0)
    append(fmt::format("ended {}", process_));
}

void MembershipFile::append(const std::string& line) {
  detail::append_to_launcher_file(detail::kMembershipFileVariable, line + '\n');
}

std::vector<std::vector<int>> MembershipFile::read(const std::string& word) const {
  std::vector<std::vector<int>> lines;
  if (!path_) return lines;
  std::ifstream file(*path_);
  // A last line without its line break is still being written.
  for (std::string line; std::getline(file, line) && !file.eof();) {
    std::istringstream words(line);
    if (std::string first; words >> first && first == word)
      lines.emplace_back(std::istream_iterator<int>(words), std::istream_iterator<int>());
  }
  return lines;
}

}  // namespace rankwise::tcp
