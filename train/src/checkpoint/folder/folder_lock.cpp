// Implements FolderLock. The holder's file "owner" names its process, and a thread of the holder
// touches that file as a heartbeat.

#include "checkpoint/folder/folder_lock.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <fstream>
#include <optional>
#include <thread>
#include <tuple>

#include "checkpoint/folder/checkpoint_folder.hpp"
#include "checkpoint/folder/heartbeat.hpp"
#include "rankwise/detail/scope_exit.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/train/checkpoints.hpp"

namespace rankwise::train {
namespace {

constexpr std::string_view kLockName = ".rankwise-lock";
constexpr std::string_view kOwnerName = "owner";
constexpr std::chrono::milliseconds kHeartbeatPoll{50};
constexpr int kHeartbeatPolls = 100;

/// The contents of the file "owner".
struct LockOwner {
  pid_t process = 0;
  std::string host;
  std::string pid_space;  // Equal for processes that see each other under the same ids.
  std::string folder;     // The private folder, as the holder names it.
};

std::string first_line_of(const fs::path& file) {
  std::string line;
  std::ifstream stream(file);
  std::getline(stream, line);
  return line;
}

/// Returns an empty string if the system does not tell.
std::string own_pid_space() {
  std::error_code error;
  const fs::path name_space = fs::read_symlink("/proc/self/ns/pid", error);
  const std::string boot = first_line_of("/proc/sys/kernel/random/boot_id");
  return error || boot.empty() ? "" : boot + " " + name_space.string();
}

void write_owner(const fs::path& file, const fs::path& private_folder) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  File out = File::create(file);
  out.write(fmt::format("{}\n{}\n{}\n{}", getpid(), host.data(), own_pid_space(),
                        private_folder.string()));
  out.finish();
}

/// Returns nothing if the file is gone or cut off, which it never is while its run holds the lock.
std::optional<LockOwner> read_owner(const fs::path& file) {
  std::ifstream in(file);
  std::error_code error;
  if (!in && (fs::exists(file, error) || error == std::errc::permission_denied))
    fail_at(file, "cannot open it, so another run may be using this folder");
  LockOwner owner;
  in >> owner.process;
  in.ignore();
  std::getline(in, owner.host);
  std::getline(in, owner.pid_space);
  std::getline(in, owner.folder, '\0');
  return in && owner.process > 0 ? std::optional(owner) : std::nullopt;
}

/// Returns whether a process of this host has ended or is stopped.
bool is_ended_or_stopped(pid_t process) {
  if (kill(process, 0) != 0 && errno == ESRCH) return true;
  const std::string status = first_line_of(fmt::format("/proc/{}/stat", process));
  const std::size_t name_end = status.rfind(") ");
  return name_end != std::string::npos && status.find_first_of("TXZ", name_end) == name_end + 2;
}

bool is_running(const LockOwner& owner, const fs::path& private_folder) {
  const bool local = !owner.pid_space.empty() && owner.pid_space == own_pid_space();
  if (local && owner.folder != private_folder.string()) return false;  // It is a copy of a lock.
  const auto first = last_heartbeat(private_folder / kOwnerName);
  for (int poll = 0; poll < kHeartbeatPolls; ++poll) {
    if (local && is_ended_or_stopped(owner.process)) return false;
    std::this_thread::sleep_for(kHeartbeatPoll);
    const auto latest = last_heartbeat(private_folder / kOwnerName);
    if (!latest) return false;
    if (latest != first) return true;
  }
  return false;
}

/// Returns how the name of a private folder begins. The generations of one run sort in order.
std::string private_prefix(const RunGeneration& run) {
  return run.id.empty() ? "" : fmt::format("{}-{:010}-", run.id, run.number);
}

bool is_of_earlier_generation(const std::string& private_name, const RunGeneration& run) {
  return !run.id.empty() && private_name.starts_with(run.id) && private_name < private_prefix(run);
}

/// Removes the lock of a run that has died or is stopped, and throws if the run is alive.
void break_lock(const fs::path& folder, const std::string& caller, const RunGeneration& run) {
  for (const fs::path& private_folder : folder_entries(folder / kLockName)) {
    const std::optional<LockOwner> owner = read_owner(private_folder / kOwnerName);
    if (owner && !is_of_earlier_generation(private_folder.filename(), run) &&
        is_running(*owner, private_folder)) {
      fail_at(folder, fmt::format("another run is saving into it, in process {} on host {}, so {} "
                                  "is refused\nhint: end that run first, or name another folder",
                                  owner->process, detail::quote(owner->host), caller));
    }
    const fs::path removed = new_temp_path(folder);
    std::error_code error;
    fs::rename(private_folder, removed, error);
    if (error != std::errc::no_such_file_or_directory)
      require_success(private_folder, "remove", error);
    remove_temp(removed);
  }
  rmdir((folder / kLockName).c_str());
}

}  // namespace

FolderLock::FolderLock(const fs::path& folder, const std::string& caller, const RunGeneration& run)
    : private_folder_(folder / kLockName / (private_prefix(run) + random_suffix())),
      process_(getpid()) {
  constexpr int kAttempts = 10;
  make_folder(folder);
  // An attempt fails if another run is faster, or if what killed saves have left fills the disk.
  for (int attempt = 1; !held(); ++attempt) {
    break_lock(folder, caller, run);
    try {
      take(folder);
    } catch (const CheckpointError&) {
      // Runs that removed each other's prepared locks after every failure could all fail.
      if (attempt == 1) remove_temp_folders(folder);
      if (attempt >= kAttempts) throw;
    }
  }
  try {
    heartbeat_ = start_heartbeat(heartbeat_file(private_folder_));
  } catch (const std::system_error& error) {
    release();
    require_success(folder, "lock", error.code());
  }
  remove_temp_folders(folder);
}

// A folder cannot be renamed onto one that has entries, so only one run succeeds.
void FolderLock::take(const fs::path& folder) {
  const fs::path prepared = create_temp_folder(folder);
  const detail::ScopeExit clean_up([&] { remove_temp(prepared); });
  std::error_code error;
  fs::create_directory(prepared / private_folder_.filename(), error);
  require_success(folder, "lock", error);
  write_owner(prepared / private_folder_.filename() / kOwnerName, private_folder_);
  fs::rename(prepared, folder / kLockName, error);
  require_success(folder, "lock", error);
}

fs::path FolderLock::heartbeat_file(const fs::path& private_folder) {
  return private_folder / kOwnerName;
}

bool FolderLock::held() const { return last_heartbeat(private_folder_ / kOwnerName).has_value(); }

void FolderLock::release() noexcept {
  if (getpid() != process_) {
    std::ignore = heartbeat_.release();  // The thread exists only in the parent.
    return;
  }
  heartbeat_.reset();
  remove_temp(private_folder_);
  rmdir(private_folder_.parent_path().c_str());  // It fails if another run holds the lock by now.
}

}  // namespace rankwise::train
