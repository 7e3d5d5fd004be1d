// Implements RunFolder: the rules for which run may save into a folder, and what it may prune.

#include "checkpoint/folder/run_folder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "parameters/packing.hpp"
#include "rankwise/detail/group/attachments.hpp"
#include "rankwise/train/checkpoints.hpp"

namespace rankwise::train {
namespace {

constexpr std::string_view kWaysOut =
    "hint: resume from it with load_latest(), or name another folder; an ElasticState resumes if "
    "you pass it the Checkpoints";
constexpr std::string_view kSecondFolder =
    "hint: if it is this run's second folder, such as one for its best model, call load_latest({}) "
    "on it, which loads nothing";

/// Returns an empty string for a checkpoint that is damaged or gone.
std::string checksum_if_readable(const CommittedCheckpoint& checkpoint) {
  try {
    return stated_checksum(checkpoint.path);
  } catch (const CheckpointError&) {
    return "";
  }
}

}  // namespace

RunFolder& RunFolder::of(const ProcessGroup& group, const fs::path& folder) {
  const fs::path path = resolved(folder);
  return *detail::attachments_of(group).get<RunFolder>("checkpoints " + path.string(), path);
}

RunFolder::~RunFolder() {
  if (const std::shared_ptr<FolderLock> lock = lock_.lock()) lock->release();
}

bool RunFolder::knows(const CommittedCheckpoint& checkpoint) const {
  const auto found = known_.find(checkpoint.name());
  if (found == known_.end()) return false;
  const std::string checksum = checksum_if_readable(checkpoint);
  return checksum.empty() || checksum == found->second.checksum;
}

bool RunFolder::owns(const CommittedCheckpoint& checkpoint) const {
  const auto found = known_.find(checkpoint.name());
  return found != known_.end() && found->second.own;
}

void RunFolder::note_load(const std::vector<CommittedCheckpoint>& present, const std::string& name,
                          const std::vector<std::string>& foreign) {
  const auto loaded = std::ranges::find(present, name, &CommittedCheckpoint::name);
  if (loaded == present.end()) return;
  for (const CommittedCheckpoint& one : present) {
    const bool led_up = one.serial <= loaded->serial && one.step <= loaded->step &&
                        std::ranges::find(foreign, one.name()) == foreign.end();
    const bool saved = knows(one) && known_.at(one.name()).saved;
    known_[one.name()] = {checksum_if_readable(one), led_up || saved, saved};
  }
  just_loaded_ = name;
}

void RunFolder::join_run(RunGeneration run, bool has_begun, std::string_view knowledge) {
  if (!run_.id.empty()) return;
  run_ = std::move(run);
  continues_run_ = has_begun;
  if (knowledge.empty()) return;
  Unpacker in{knowledge};
  just_loaded_ = in.text();
  while (!in.bytes.empty()) {
    const std::string name = in.text();
    known_.try_emplace(name, Known{in.text(), in.number() != 0, in.number() != 0});
  }
}

std::string RunFolder::knowledge() const {
  Packer out;
  out.text(just_loaded_);
  for (const auto& [name, known] : known_)
    out.text(name).text(known.checksum).number(known.own ? 1 : 0).number(known.saved ? 1 : 0);
  return std::move(out.bytes);
}

// The latest manifest says who saved it, and which of the others that run counted as its own.
std::vector<CommittedCheckpoint> RunFolder::list_with_earlier_saves() {
  std::vector<CommittedCheckpoint> present = list_committed(folder_);
  if (!continues_run_ || present.empty() || knows(present.back())) return present;
  Manifest latest;
  try {
    latest = read_manifest(present.back().path);
  } catch (const CheckpointError&) {
    // A rank 0 that was dropped may have pruned it meanwhile, after a save of its own.
    std::vector<CommittedCheckpoint> now = list_committed(folder_);
    if (now.empty() || now.back().name() == present.back().name()) throw;
    return list_with_earlier_saves();
  }
  if (latest.run != run_.id) return present;
  for (const CommittedCheckpoint& one : present) {
    const bool own = std::ranges::find(latest.foreign, one.name()) == latest.foreign.end();
    const bool saved = knows(one) ? known_.at(one.name()).saved : own;
    known_[one.name()] = {checksum_if_readable(one), own, saved};
  }
  just_loaded_.clear();
  return present;
}

void RunFolder::require_next(std::int64_t step, bool may_go_back, const std::string& caller) {
  const std::vector<CommittedCheckpoint> present = list_with_earlier_saves();
  if (present.empty()) return require_no_checkpoint(folder_);
  const CommittedCheckpoint& latest = present.back();
  const bool known = knows(latest);
  if (!known && !known_.empty()) {
    fail_at(latest.path,
            fmt::format("another run has saved it since this run last saved or loaded, so this run "
                        "is out of date, and {} is refused\n{}",
                        caller, kWaysOut));
  }
  if (latest.step > step && !(known && (may_go_back || continues_run_))) {
    fail_at(latest.path, fmt::format("it is later than step {}, and {} has not resumed from "
                                     "this folder, so it is refused\n{}\n{}",
                                     step, caller, kWaysOut, kSecondFolder));
  }
  if (!known) {
    fail_at(latest.path, fmt::format("another run has saved it, and this run has not resumed from "
                                     "this folder, so {} is refused\n{}\n{}",
                                     caller, kWaysOut, kSecondFolder));
  }
}

std::shared_ptr<FolderLock> RunFolder::lock_for_save(std::int64_t step, bool may_go_back,
                                                     const std::string& caller) {
  // The first check keeps a run that may not save from breaking another's lock.
  require_next(step, may_go_back, caller);
  std::shared_ptr<FolderLock> lock = lock_.lock();
  if (lock && lock->held()) return lock;
  if (lock) lock->release();
  lock_ = lock = std::make_shared<FolderLock>(folder_, caller, run_);
  require_next(step, may_go_back, caller);
  return lock;
}

void RunFolder::require_lock(const std::string& caller) const {
  if (const std::shared_ptr<FolderLock> lock = lock_.lock(); lock && lock->held()) return;
  fail_at(folder_, fmt::format("another run has taken it over, or it was removed, during {}\n{}",
                               caller, kWaysOut));
}

std::string RunFolder::commit(const fs::path& temp_folder, Manifest manifest) {
  const std::vector<CommittedCheckpoint> present = list_committed(folder_);
  for (const CommittedCheckpoint& one : present) {
    if (!owns(one)) manifest.foreign.push_back(one.name());
  }
  manifest.run = run_.id;
  write_manifest(manifest, temp_folder);
  sync_folder(temp_folder);
  std::string name = committed_name(present.empty() ? 1 : present.back().serial + 1, manifest.step);
  // This comes first, because the rename may succeed and the sync after it fail.
  known_[name] = {stated_checksum(temp_folder), true, true};
  rename_durably(temp_folder, folder_ / name);
  return name;
}

void RunFolder::prune(std::size_t keep, const FolderLock& lock) {
  const std::string preferred = std::exchange(just_loaded_, {});
  std::vector<CommittedCheckpoint> own = list_committed(folder_);
  std::erase_if(own, [&](const CommittedCheckpoint& one) { return !owns(one); });
  if (keep == 0 || own.size() <= keep) return;
  std::map<std::int64_t, std::string> last_of_step;
  for (const CommittedCheckpoint& one : own) last_of_step[one.step] = one.name();
  std::ranges::stable_partition(
      own, [&](const CommittedCheckpoint& one) { return one.name() != last_of_step[one.step]; });
  std::stable_partition(own.begin(), own.end() - 1,
                        [&](const CommittedCheckpoint& one) { return one.name() != preferred; });
  for (std::size_t i = 0; i + keep < own.size(); ++i) {
    const fs::path removed = new_temp_path(lock.private_folder());
    if (knows(own[i])) {
      rename_durably(own[i].path, removed);
      sync_folder(folder_);
      remove_temp(removed);
    }
    known_.erase(own[i].name());
  }
}

}  // namespace rankwise::train
