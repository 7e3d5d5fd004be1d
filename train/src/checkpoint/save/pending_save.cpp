// Implements PendingSave. A report is a checksum and then a packed manifest, so rank 0 can tell a
// complete report from one that is being written. Rank 0 opens the file anew at each look, because
// NFS shows another host's writes only then.

#include "checkpoint/save/pending_save.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <tuple>

#include "checkpoint/folder/heartbeat.hpp"
#include "rankwise/train/checkpoints.hpp"

namespace rankwise::train {
namespace {

constexpr std::size_t kReportChecksumBytes = 64;
constexpr std::chrono::milliseconds kLongestPause{50};

fs::path report_path(const fs::path& temp_folder, int member) {
  return temp_folder / fmt::format("rank-{:05}.report", member);
}

/// Returns nothing if the report is not complete yet.
std::optional<Manifest> read_report(const fs::path& path) {
  const File file = File::open(path);
  const std::string bytes = file.read(0, file.size());
  if (bytes.size() < kReportChecksumBytes) return std::nullopt;
  const std::string_view packed = std::string_view(bytes).substr(kReportChecksumBytes);
  if (!bytes.starts_with(sha256(packed))) return std::nullopt;
  return unpack_manifest(packed);
}

}  // namespace

PendingSave::PendingSave(Job job) : job_(std::move(job)), process_(getpid()) {
  if (!reports()) return;
  if (std::error_code ignored; !fs::is_directory(job_.temp_folder, ignored)) {
    fail_at(job_.temp_folder,
            fmt::format("member {} does not see the folder that member 0 has made for {}\nhint: "
                        "all members must name the same folder, on a file system that they share",
                        job_.member, job_.caller));
  }
  File::create(report_path(job_.temp_folder, job_.member)).close();
}

PendingSave::~PendingSave() {
  if (getpid() != process_) std::ignore = thread_.release();  // It exists only in the parent.
}

void PendingSave::start() {
  in_background_ = true;
  if (job_.member != 0 && !reports()) return;
  try {
    thread_ = std::make_unique<detail::StoppableThread>(
        [this](const Sleep& sleep) { run_in_background(sleep); });
  } catch (const std::system_error& error) {
    note_error(CheckpointError(fmt::format("{}: cannot start the thread that writes it: {}",
                                           job_.temp_folder.string(), error.what())));
  }
}

void PendingSave::run_in_background(const Sleep& sleep) {
  try {
    const auto heartbeat =
        reports() ? start_heartbeat(report_path(job_.temp_folder, job_.member)) : nullptr;
    write();
    if (job_.member == 0) commit(sleep);
  } catch (const std::exception& error) {
    note_error(CheckpointError(fmt::format("{}: {}", job_.temp_folder.string(), error.what())));
  }
  done_.set_value();
}

void PendingSave::write() {
  try {
    manifest_ = write_pieces(job_.pieces, job_.member, job_.step, job_.temp_folder, job_.site);
    if (!reports()) return;
    const std::string packed = pack_manifest(std::exchange(manifest_, {}));
    File report = File::overwrite(report_path(job_.temp_folder, job_.member));
    report.write(sha256(packed) + packed);
    report.close();
  } catch (const CheckpointError& error) {
    // If the folder is gone, rank 0 has given up or lost its lock, and reports that.
    std::error_code unknown;
    const bool removed = reports() && !fs::exists(job_.temp_folder, unknown) && !unknown;
    note_error(error, removed ? Cause::OtherMember : Cause::ThisMember);
  }
}

bool PendingSave::merge_report(int member, const Sleep& sleep) {
  const fs::path path = report_path(job_.temp_folder, member);
  bool waits = true;
  try {
    HeartbeatWatch watch(path);
    std::optional<Manifest> report = read_report(path);
    for (std::chrono::milliseconds pause{1}; !report; pause = std::min(2 * pause, kLongestPause)) {
      waits = sleep(pause) && watch.silence_after(pause) < patience_.load();
      report = read_report(path);
      if (!report && !waits)
        fail_at(job_.temp_folder, fmt::format("member {} has not finished its file", member));
    }
    manifest_.merge(std::move(*report));
    return true;
  } catch (const CheckpointError& error) {
    std::error_code unknown;
    const bool withdrawn =
        !fs::exists(path, unknown) && !unknown && fs::exists(job_.temp_folder, unknown);
    note_error(error, withdrawn ? Cause::OtherMember : Cause::ThisMember);
    return waits;
  }
}

// It waits for all members even after a failure. Removing the folder sooner would make the others
// fail too, with errors that hide the cause.
void PendingSave::commit(const Sleep& sleep) {
  for (const int member : commit_.reporters) {
    if (!merge_report(member, sleep)) break;
  }
  try {
    if (!error_) {
      for (const int member : commit_.reporters) remove_file(report_path(job_.temp_folder, member));
      name_ = commit_.run->commit(job_.temp_folder, std::move(manifest_));
      commit_.run->prune(commit_.keep, *commit_.lock);
      return;
    }
  } catch (const CheckpointError& error) {
    note_error(error);
  }
  remove_temp(job_.temp_folder);
  try {
    commit_.run->require_lock(job_.caller);
  } catch (const CheckpointError& error) {
    note_error(error, Cause::LostLock);
  }
}

void PendingSave::note_error(const std::exception& error, Cause cause) {
  if (reports()) remove_temp(report_path(job_.temp_folder, job_.member));
  // A lost lock makes writes and renames fail, and is then the cause to report.
  if (error_ && cause != Cause::LostLock) return;
  std::string text = error.what();
  if (in_background_)
    text += fmt::format("\nThis was the save of step {}, from {}.", job_.step, job_.caller);
  error_ = std::make_exception_ptr(CheckpointError(text, {job_.global_rank}));
  cause_ = cause;
}

void PendingSave::finish_file() {
  if (in_background_ && job_.member == 0) return;
  in_background_ ? thread_.reset() : write();
  if (error_) std::rethrow_exception(error_);
}

std::string PendingSave::finish_commit(bool member_failed) {
  // All reports have been written, but a file system's cache may show them late.
  patience_ = member_failed ? std::chrono::minutes(0) : std::chrono::minutes(1);
  if (!in_background_) {
    commit([](std::chrono::nanoseconds pause) { return std::this_thread::sleep_for(pause), true; });
  } else if (thread_) {
    when_done_.wait();
    thread_.reset();
  }
  if (error_ && (!member_failed || cause_ == Cause::LostLock)) std::rethrow_exception(error_);
  return name_;
}

std::exception_ptr PendingSave::finish_alone(const Patience& patience) {
  if (getpid() != process_) return nullptr;
  do {
    patience_ = patience();
  } while (thread_ && when_done_.wait_for(kLongestPause) == std::future_status::timeout);
  thread_.reset();
  return cause_ == Cause::OtherMember ? nullptr : error_;  // That member reports its own.
}

void PendingSave::wait_for_commit(std::chrono::nanoseconds patience,
                                  std::chrono::nanoseconds longest) const {
  if (job_.member == 0 || getpid() != process_) return;
  HeartbeatWatch watch(FolderLock::heartbeat_file(job_.temp_folder.parent_path()));
  for (std::error_code ignored; longest.count() > 0 && fs::exists(job_.temp_folder, ignored);
       longest -= kLongestPause) {
    std::this_thread::sleep_for(kLongestPause);
    if (watch.silence_after(kLongestPause) >= patience) return;
  }
}

}  // namespace rankwise::train
