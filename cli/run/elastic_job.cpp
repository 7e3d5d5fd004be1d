// Implements ElasticJob. Until the first generation, all initial processes count as members.

#include "run/elastic_job.hpp"

#include <algorithm>
#include <csignal>

#include "rankwise/detail/util/units.hpp"
#include "rankwise/preemption.hpp"
#include "util/words.hpp"

namespace rankwise::cli {

ElasticJob::ElasticJob(int ranks, int max_replacements) : max_replacements_(max_replacements) {
  for (int rank = 0; rank < ranks; ++rank) processes_.push_back({.rank = rank});
}

void ElasticJob::read(std::string_view text) {
  for (const char character : text) {
    if (character != '\n') {
      partial_line_ += character;
      continue;
    }
    read_line(partial_line_);
    partial_line_.clear();
  }
}

void ElasticJob::read_line(std::string_view line) {
  const std::vector<std::string_view> words = words_of(line);
  std::vector<int> named;
  std::optional<int> first;
  for (std::size_t i = 1; i < words.size(); ++i) {
    // A newcomer that was started by hand has no number, and is left out.
    const std::int64_t number = detail::parse_integer(words[i]).value_or(-1);
    if (number < 0 || number >= std::ssize(processes_)) continue;
    named.push_back(static_cast<int>(number));
    if (i == 1) first = named.front();
  }
  if (named.empty()) return;
  if (words.front() == "members") begin_generation(named, first);
  if (words.front() == "ended") processes_[named.front()].ended = true;
  if (words.front() == "fixed") fixed_world_ = true;
}

void ElasticJob::begin_generation(const std::vector<int>& members, std::optional<int> root) {
  // A rank 0 that froze before it could write its line writes it when it wakes, which is too late.
  const auto was_dropped = [&](int p) { return processes_[p].role == Process::Role::Dropped; };
  if (std::ranges::any_of(members, was_dropped)) return;
  for (Process& process : processes_) {
    if (process.role != Process::Role::Member) continue;
    process.role = has_generation_ ? Process::Role::Dropped : Process::Role::Newcomer;
  }
  for (const int member : members) {
    processes_[member].role = Process::Role::Member;
    processes_[member].ended = false;  // The program may call run_elastic() again.
  }
  root_ = root;
  has_generation_ = true;
  fixed_world_ = false;
}

void ElasticJob::exited(int process, std::optional<int> status) {
  processes_[process].running = false;
  processes_[process].status = status;
  if (status.value_or(0) != 0) failures_.push_back(process);
}

bool ElasticJob::needs_replacement(const Process& process) const {
  if (process.replaced || process.role == Process::Role::Member) return false;
  // A waiting newcomer may learn of a preemption before a member has written "ended".
  const int status = process.status.value_or(0);
  return process.role == Process::Role::Dropped || (status != 0 && status != kPreemptedStatus);
}

ElasticJob::Actions ElasticJob::next_actions() {
  Actions actions;
  if (over()) return actions;
  // Those that have ended come first, so that no process is killed for want of their place.
  int left = max_replacements_ - replacements_;
  for (std::size_t i = 0; i < processes_.size() && left > 0; ++i) {
    if (processes_[i].running || !needs_replacement(processes_[i])) continue;
    const int rank = processes_[i].rank;
    processes_[i].replaced = true;
    actions.start.push_back({static_cast<int>(processes_.size()), rank, ++replacements_});
    processes_.push_back({.rank = rank, .role = Process::Role::Newcomer});
    --left;
  }
  for (const Process& process : processes_) left -= process.running && process.killed ? 1 : 0;
  for (int i = 0; i < std::ssize(processes_) && left > 0; ++i) {
    Process& process = processes_[i];
    if (!process.running || process.killed || !needs_replacement(process)) continue;
    process.killed = true;
    actions.kill.push_back(i);
    --left;
  }
  return actions;
}

bool ElasticJob::over() const {
  bool any_running = false;
  for (const Process& process : processes_) {
    if (process.role != Process::Role::Member) continue;
    if (process.ended || process.status == kPreemptedStatus) return true;
    any_running |= process.running;
  }
  return !any_running || fixed_world_failed();
}

bool ElasticJob::is_finishing(int process) const {
  const Process& known = processes_[process];
  return known.ended && known.role == Process::Role::Member && !fixed_world_failed();
}

int ElasticJob::status() const {
  std::optional<int> first_lost;
  std::optional<int> first_survivor;
  for (const int failed : failures_) {
    const Process& process = processes_[failed];
    if (process.role != Process::Role::Member) continue;
    if (process.status == kPreemptedStatus) return kPreemptedStatus;
    std::optional<int>& first = process.ended ? first_survivor : first_lost;
    if (!first) first = process.status;
  }
  if (first_survivor) return first_lost.value_or(*first_survivor);
  const bool finished = std::ranges::any_of(processes_, [](const Process& process) {
    return process.role == Process::Role::Member && process.ended && process.status == 0;
  });
  if (finished && !fixed_world_failed()) {
    // Rank 0 has the job's result, so its loss counts even after the world has closed. It has no
    // status if the launcher had to end it.
    if (!root_ || processes_[*root_].ended) return 0;
    return processes_[*root_].status.value_or(128 + SIGKILL);
  }
  if (first_lost) return *first_lost;
  return fixed_world_failed() ? processes_[failures_.front()].status.value() : 0;
}

}  // namespace rankwise::cli
