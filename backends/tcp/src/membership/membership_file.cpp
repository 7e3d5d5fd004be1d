// This file implements membership_file.hpp.

#include "membership/membership_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <sstream>

#include "membership/wire.hpp"
#include "rankwise/detail/config/launcher.hpp"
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

void MembershipFile::write_members(const detail::View& view) const {
  std::string line = "members";
  for (const detail::Peer& member : view.members) {
    const int process = MemberAddress::parse(member.address).process;
    if (process >= 0) line += fmt::format(" {}", process);
  }
  append(line);
}

void MembershipFile::write_end(bool founder) const {
  const std::vector<std::vector<int>> generations = read("members");
  if (generations.empty() ? founder : std::ranges::count(generations.back(), process_) > 0)
    append(fmt::format("ended {}", process_));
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

void MembershipFile::append(const std::string& line) const {
  const int descriptor = path_ ? open(path_->c_str(), O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
  if (descriptor < 0) return;
  const std::string text = line + '\n';
  [[maybe_unused]] const ssize_t written = write(descriptor, text.data(), text.size());
  close(descriptor);
}

}  // namespace rankwise::tcp
