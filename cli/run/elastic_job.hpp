// Tracks the state of `rankwise run --elastic`: which processes are members, which to replace, when
// the job is over, and with which status. It makes no system call. Only the supervisor uses it.

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise::cli {

/// Processes have the numbers of detail::kProcessVariable. The initial ones come first, and each
/// replacement gets the next number.
class ElasticJob {
 public:
  /// A process that is to start in the place of a lost one, with the same RANK.
  struct Replacement {
    int process = 0;
    int rank = 0;
    int count = 0;  ///< It is 1 for the job's first replacement.
    bool operator==(const Replacement&) const = default;
  };
  struct Actions {
    /// The dropped processes to kill. Each is replaced once it has ended, and so has left its GPU.
    std::vector<int> kill;
    std::vector<Replacement> start;
  };

  ElasticJob(int ranks, int max_replacements);

  /// Takes the next bytes of the membership file. It ignores the lines that it does not understand.
  void read(std::string_view text);
  /// Notes the end of a process, after the lines that it wrote have been read. `status` is empty if
  /// the launcher ended it, which is no failure of its own.
  void exited(int process, std::optional<int> status);

  /// Returns what to do now, and counts it as done. A process is replaced only once a generation
  /// goes on without it, so a job that fails, or that is not elastic, starts no replacement.
  Actions next_actions();
  /// Returns whether the processes that have not finished should be stopped. It can turn false
  /// again, if a later generation shows that the job goes on.
  bool over() const;
  /// Returns whether the process has left the job in order, and may now take its time.
  bool is_finishing(int process) const;
  /// Returns 0 if the survivors have finished with their rank 0, and otherwise the status of the
  /// likeliest cause.
  int status() const;

 private:
  struct Process {
    enum class Role { Member, Newcomer, Dropped };

    int rank = 0;
    Role role = Role::Member;
    bool running = true;
    bool ended = false;  // Whether it has written "ended".
    bool killed = false;
    bool replaced = false;
    std::optional<int> status;
  };

  void read_line(std::string_view line);
  void begin_generation(const std::vector<int>& members, std::optional<int> root);
  bool needs_replacement(const Process& process) const;
  /// Returns whether a process has failed in a program whose world cannot go on without it.
  bool fixed_world_failed() const { return fixed_world_ && !failures_.empty(); }

  std::vector<Process> processes_;
  std::vector<int> failures_;  // The processes that have failed, in that order.
  std::optional<int> root_;    // Rank 0 of the latest generation, if this launcher has started it.
  std::string partial_line_;
  int max_replacements_;
  int replacements_ = 0;
  bool has_generation_ = false;
  bool fixed_world_ = false;  // Whether the latest world is one of run(), and not a generation.
};

}  // namespace rankwise::cli
