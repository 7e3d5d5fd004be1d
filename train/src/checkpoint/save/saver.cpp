// Implements Saver. The members agree on who writes which piece, and the group's rank 0 locks the
// folder and creates a temporary one. A PendingSave on each member does the rest, either on a
// thread from a copy of the state, or on the rank's thread from the state itself.

#include "checkpoint/save/saver.hpp"

#include <fmt/format.h>

#include "checkpoint/save/rank_saves.hpp"
#include "parameters/ownership.hpp"
#include "parameters/state_checks.hpp"
#include "rankwise/detail/group/attachments.hpp"
#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/memory.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "util/collective_errors.hpp"

namespace rankwise::train {
namespace {

/// Collective: returns the pieces of this member's state, in the order of their names.
std::vector<NamedPiece> pieces_to_save(const detail::HelperCall& call, const State& state) {
  std::vector<NamedPiece> pieces;
  run_and_share_error(call, [&] {
    require_data(call, state, false);
    // Even the host's tensors may hold zeros that were read from such a GPU.
    if (!detail::has_values(call.group.device()))
      call.refuse("the config's device is \"meta\", so this run has computed nothing to save");
    for (const auto& [name, entry] : detail::entries_of(state)) {
      if (entry.before_save) entry.before_save();
      pieces.push_back({name, entry.tensor.dtype(), piece_of(entry.tensor, entry.part)});
    }
  });
  return pieces;
}

/// Returns the memory that an element's copy takes, so that the next copy is aligned too.
std::int64_t aligned_copy_bytes(const Tensor& elements) {
  return (static_cast<std::int64_t>(elements.bytes()) + 63) / 64 * 64;
}

}  // namespace

// An exception must end the world at once, or the other ranks would time out meanwhile.
Checkpoints::Saver::~Saver() {
  if (!pending_) return;
  std::uncaught_exceptions() > 0 ? rank_saves_->take_over_later(pending_)
                                 : rank_saves_->take_over(pending_);
}

RankSaves& Checkpoints::Saver::rank_saves() {
  if (rank_saves_) return *rank_saves_;
  const std::string key = "background saves";
  detail::Rank& rank = detail::Rank::of(group_);
  detail::HelperState& state = rank.helper_state();
  const bool is_first = !state.attachments.contains(key);
  rank_saves_ = state.attachments.get<RankSaves>(key, rank);
  if (is_first) state.finishers.emplace_back([saves = rank_saves_] { return saves->end(); });
  return *rank_saves_;
}

RunFolder& Checkpoints::Saver::idle_run_folder(const fs::path& folder) {
  RunFolder& run = RunFolder::of(group_, folder);
  rank_saves().finish_all_in(run);
  return run;
}

void Checkpoints::Saver::copy_to_host(std::vector<OwnedPiece>& pieces, const CallSite& site) {
  std::int64_t bytes = 0;
  for (const OwnedPiece& piece : pieces) bytes += aligned_copy_bytes(piece.elements);
  if (copy_.numel() < bytes) {
    copy_ = {};
    try {
      // It is not pinned, because CUDA frees such memory in exit(), before the save has finished.
      copy_ = detail::device_bytes(bytes, Device::cpu(), site);
    } catch (const BackendError& error) {
      fail_at(folder_, fmt::format("cannot copy the state to the host: {}\nhint: save() needs no "
                                   "such copy",
                                   error.what()));
    }
  }
  std::int64_t offset = 0;
  for (OwnedPiece& piece : pieces) {
    const std::int64_t begin = std::exchange(offset, offset + aligned_copy_bytes(piece.elements));
    Tensor copy = detail::view_as(copy_.slice(begin, offset), piece.elements);
    copy.copy_from(piece.elements, site);
    piece.elements = std::move(copy);
  }
}

std::vector<OwnedPiece> Checkpoints::Saver::collect(const detail::HelperCall& call,
                                                    const Arguments& arguments, bool copies) {
  require_none_in_flight(call, arguments.state, false);
  detail::require_same_text(call,
                            fmt::format("step {}, keeping {}{}", arguments.step, options_.keep,
                                        options_.compare_replicas ? "" : ", without comparing"),
                            "the checkpoint",
                            "all members must save the same step, with the same options");
  if (arguments.step < 0) call.refuse(fmt::format("the step is {}, below 0", arguments.step));
  std::vector<NamedPiece> held = pieces_to_save(call, arguments.state);
  const std::vector<Ownership> ownerships = assign_owners(call, held);

  std::vector<OwnedPiece> own;
  std::vector<Tensor> elements;
  for (std::size_t i = 0; i < held.size(); ++i) {
    const detail::StateEntry& entry = detail::entries_of(arguments.state).at(held[i].name);
    elements.push_back(without_padding(entry.tensor, entry.part));
    if (ownerships[i].owned)
      own.push_back({held[i].name, elements[i], held[i].piece, entry.is_weight});
  }
  // A replica must be hashed now, because only its owner has a copy. The owner hashes that copy, so
  // that it reads a GPU's tensor only once.
  std::uint64_t checksum = 0;
  run_and_share_error(call, [&] {
    if (copies) copy_to_host(own, call.site);
    for (std::size_t i = 0, next = 0; i < held.size(); ++i) {
      const Tensor& hashed = ownerships[i].owned ? own[next++].elements : elements[i];
      if (!options_.compare_replicas || ownerships[i].holders == 1) continue;
      held[i].fingerprint = detail::fingerprint(hashed, call.site);
      checksum += replica_term(ownerships[i], held[i].fingerprint);
    }
  });
  call.group.allreduce(call.wrap(std::span(&checksum, 1)), ReduceOp::Sum, call.site);
  if (checksum != 0) assign_owners(call, held);  // It throws, and names the replicas that differ.
  return own;
}

void Checkpoints::Saver::start_thread(const std::shared_ptr<PendingSave>& save) {
  rank_saves().add(save);
  pending_ = save;
  save->start();
}

std::shared_ptr<PendingSave> Checkpoints::Saver::begin(const detail::HelperCall& call,
                                                       const Arguments& arguments,
                                                       bool in_background) {
  wait(call);
  PendingSave::Job job{.member = group_.rank(),
                       .global_rank = group_.global_rank(group_.rank()),
                       .step = arguments.step,
                       .pieces = collect(call, arguments, in_background),
                       .caller = fmt::format("{} at {}", call.name, call.location()),
                       .site = call.site};
  const std::string caller = job.caller;
  RunFolder* run = nullptr;  // It stays null on all members but rank 0.
  const std::string temp_name = compute_on_root(call, [&] {
    run = &idle_run_folder(folder_);
    lock_ = run->lock_for_save(arguments.step, arguments.may_go_back, caller);
    // The members may reach the folder by different paths.
    return create_temp_folder(lock_->private_folder()).lexically_relative(run->path()).string();
  });

  std::shared_ptr<PendingSave> save;
  try {
    run_and_share_error(call, [&] {
      job.temp_folder = resolved(folder_) / temp_name;  // The program may change its directory.
      save = std::make_shared<PendingSave>(std::move(job));
    });
  } catch (const CheckpointError&) {
    run_and_share_error(call, [&] {
      if (run == nullptr) return;
      remove_temp(run->path() / temp_name);
      run->require_lock(caller);
    });
    throw;
  }

  // Rank 0 starts last, so every thread for which it waits exists, even if the world fails here.
  if (in_background && run == nullptr) start_thread(save);
  const std::uint8_t reports = save->reports() ? 1 : 0;
  std::vector<std::uint8_t> all(run == nullptr ? 0 : group_.size());
  call.group.gather(call.wrap(std::span(&reports, 1)), call.wrap(std::span(all)), 0, call.site);
  if (run == nullptr) return save;
  PendingSave::Commit commit{run, lock_, options_.keep};
  for (int member = 0; member < group_.size(); ++member) {
    if (all[member] != 0) commit.reporters.push_back(member);
  }
  save->set_commit(std::move(commit));
  if (!in_background) return save;
  start_thread(save);
  // Otherwise the speed of the disk would decide which checkpoint the next generation finds.
  if (elastic_run_ && detail::Rank::of(group_).simulated()) rank_saves().finish_all_in(*run);
  return save;
}

fs::path Checkpoints::Saver::complete(const detail::HelperCall& call, PendingSave& save) {
  std::exception_ptr failure;
  try {
    run_and_share_error(call, [&] { save.finish_file(); });
  } catch (const CheckpointError&) {
    failure = std::current_exception();
  }
  // If the world has failed above, the save stays pending, and the destructor finishes it.
  const std::shared_ptr<PendingSave> reported = std::exchange(pending_, nullptr);
  rank_saves().remove(reported);
  const std::string name =
      compute_on_root(call, [&] { return save.finish_commit(failure != nullptr); });
  if (failure) std::rethrow_exception(failure);
  return folder_ / name;
}

fs::path Checkpoints::Saver::save(const detail::HelperCall& call, const Arguments& arguments) {
  return complete(call, *begin(call, arguments, false));
}

void Checkpoints::Saver::start_save(const detail::HelperCall& call, const Arguments& arguments) {
  begin(call, arguments, true);
}

std::optional<fs::path> Checkpoints::Saver::wait(const detail::HelperCall& call) {
  std::optional<fs::path> saved;
  if (pending_) saved = complete(call, *pending_);
  run_and_share_error(call, [&] { rank_saves().throw_kept_error(); });
  if (detail::ElasticMember* member = detail::elastic_member_of(group_); member && !elastic_run_) {
    elastic_run_.emplace(call, *member, folder_,
                         [&]() -> RunFolder& { return idle_run_folder(folder_); });
  }
  return saved;
}

void Checkpoints::Saver::share_load(const detail::HelperCall& call) {
  if (elastic_run_)
    elastic_run_->share_load(call, [&]() -> RunFolder& { return idle_run_folder(folder_); });
}

}  // namespace rankwise::train
