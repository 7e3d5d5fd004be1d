// The environment variables and the files through which `rankwise run` and its processes inform
// each other. The launcher, the backends and save_if_preempted() use them.
#pragma once

#include <string_view>

namespace rankwise::detail {

/// `rankwise run` sets this environment variable to the path of a file. A rank appends to that
/// file, as a binary int, the rank that a PeerError blames. In an elastic job, whose ranks change,
/// the process whose own exception has ended the job appends its number of kProcessVariable
/// instead.
constexpr const char* kBlameVariable = "RANKWISE_BLAME_FILE";

/// `rankwise run` sets this one to the path of another file. A rank appends a line to it once its
/// world has saved after a preemption, and has ended well.
constexpr const char* kSavedVariable = "RANKWISE_SAVED_FILE";

/// A process that has this environment variable, with the value 1, is no founder of an elastic job.
/// It waits until the running job admits it.
constexpr const char* kJoinVariable = "RANKWISE_JOIN";

/// `rankwise run --elastic` sets the first of these variables to the path of a file, and the second
/// to a number that no other process of the job has. A founder's number is its rank. The launcher
/// and the processes append lines of text to the file, each by one write:
///
///     died P            The launcher has seen process P end.
///     members P P ...   A generation has these processes. Its rank 0 writes this before it starts.
///                       They are in the order of their ranks, and one without a number is -1.
///     ended P           Process P knows that the job is over.
///     fixed P           Process P starts a world of run(), which cannot go on after a loss.
constexpr const char* kMembershipFileVariable = "RANKWISE_MEMBERSHIP_FILE";
constexpr const char* kProcessVariable = "RANKWISE_PROCESS";

/// Appends the bytes, by one write, to the file that the variable names. Without such a file, it
/// does nothing.
void append_to_launcher_file(const char* variable, std::string_view bytes);
/// Appends a process's number to the file of kBlameVariable.
void blame_process(int number);

}  // namespace rankwise::detail
