// The background saves of one rank whose outcome the program has not been told. They outlive their
// Checkpoints objects here, so that no failure is lost. Only Saver uses this class, on the rank's
// thread.
#pragma once

#include <algorithm>
#include <chrono>
#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "checkpoint/save/abandoned_saves.hpp"
#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/detail/group/rank.hpp"

namespace rankwise::train {

class RankSaves {
 public:
  explicit RankSaves(detail::Rank& rank) : rank_(rank) {
    detail::ElasticMember* member = rank.helper_state().elastic_member;
    if (member != nullptr && !rank.simulated())
      abandoned_ = member->attachments.get<AbandonedSaves>("abandoned saves");
  }

  void add(std::shared_ptr<PendingSave> save) { saves_.push_back(std::move(save)); }
  /// Forgets a save. Returns false if the rank's end has already done so.
  bool remove(const std::shared_ptr<PendingSave>& save) { return std::erase(saves_, save) > 0; }

  /// Finishes and forgets a save, and keeps its error. A generation that has failed abandons it.
  void take_over(const std::shared_ptr<PendingSave>& save) {
    if (!remove(save)) return;
    if (const auto abandoned = abandoned_.lock(); abandoned && !rank_.running())
      return abandoned->add(save);
    if (const std::exception_ptr error = finish(*save)) errors_.push_back(error);
  }

  /// Leaves a save to go on until the next throw_kept_error() or the end.
  void take_over_later(std::shared_ptr<PendingSave> save) { ownerless_.push_back(std::move(save)); }

  /// Finishes the saves that change `run`. Each keeps its error for its own Saver.
  void finish_all_in(const RunFolder& run) const {
    for (const std::shared_ptr<PendingSave>& save : saves_) {
      if (save->run() == &run) finish(*save);
    }
  }

  /// Throws the oldest error that was kept, if there is one, and forgets it.
  void throw_kept_error() {
    if (const auto abandoned = abandoned_.lock()) abandoned->finish_all();
    for (const std::shared_ptr<PendingSave>& save : std::exchange(ownerless_, {})) take_over(save);
    if (errors_.empty()) return;
    const std::exception_ptr error = errors_.front();
    errors_.erase(errors_.begin());
    std::rethrow_exception(error);
  }

  /// Finishes all saves, and returns all errors.
  std::vector<std::exception_ptr> end() {
    for (const std::shared_ptr<PendingSave>& save : std::vector(saves_)) take_over(save);
    ownerless_.clear();
    return std::exchange(errors_, {});
  }

 private:
  // Once the world has failed, a member may have been lost, and would never finish its file. A
  // simulated member's thread always finishes, and to wait for it keeps the run deterministic.
  std::exception_ptr finish(PendingSave& save) const {
    constexpr std::chrono::nanoseconds kShort = std::chrono::seconds(2);
    const auto usual = std::max<std::chrono::nanoseconds>(rank_.timeout(), std::chrono::minutes(1));
    const auto may_be_lost = [this] { return !rank_.running() && !rank_.simulated(); };
    if (!abandoned_.expired())
      return save.finish_alone([&] { return may_be_lost() ? AbandonedSaves::kPatience : usual; });
    const std::exception_ptr error =
        save.finish_alone([&] { return may_be_lost() ? kShort : usual; });
    // A launcher ends rank 0 soon after any member has exited with a failure.
    if (may_be_lost()) save.wait_for_commit(kShort, usual);
    return error;
  }

  const detail::Rank& rank_;
  std::weak_ptr<AbandonedSaves> abandoned_;  // Only a real backend under run_elastic() has it.
  std::vector<std::shared_ptr<PendingSave>> saves_;
  std::vector<std::shared_ptr<PendingSave>> ownerless_;
  std::vector<std::exception_ptr> errors_;
};

}  // namespace rankwise::train
