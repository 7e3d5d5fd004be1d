// Implements Checkpoints, which leaves saving to its Saver, and load_safetensors(). In a load, the
// group's rank 0 reads the manifest or the model's headers, and tells each member what to read.

#include "rankwise/train/checkpoints.hpp"

#include <fmt/format.h>

#include <cstdio>

#include "checkpoint/folder/run_folder.hpp"
#include "checkpoint/load/load_plan.hpp"
#include "checkpoint/load/model_files.hpp"
#include "checkpoint/load/state_loader.hpp"
#include "checkpoint/save/saver.hpp"
#include "parameters/state_checks.hpp"
#include "util/collective_errors.hpp"

namespace rankwise::train {
namespace {

using detail::HelperCall;

/// Collective: returns the checkpoint's manifest, or on members other than 0 a manifest that has at
/// least what their state needs.
Manifest share_manifest(const HelperCall& call, const fs::path& checkpoint, const State& state) {
  const bool root = call.group.rank() == 0;
  Manifest manifest;
  std::string checksum;
  run_and_share_error(call, [&] {
    require_data(call, state, true);
    checksum = stated_checksum(checkpoint);
    if (root) manifest = read_manifest(checkpoint);
  });
  detail::require_same_text(call, checksum, "the manifest's checksum",
                            "all members must load the same checkpoint");
  const std::vector<std::string> wanted = call.gather(pack_wanted(state), 0);
  const std::string plan = call.scatter(plan_loads(manifest, wanted), 0);
  run_and_share_error(call, [&] {
    require_true_padding(call, wanted);
    if (!root) manifest = plan.empty() ? read_manifest(checkpoint) : unpack_manifest(plan);
  });
  return manifest;
}

/// Collective: takes all members through the loader's steps.
void fill_state(const HelperCall& call, StateLoader& loader) {
  run_and_share_error(call, [&] { loader.require_compatible(); });
  run_and_share_error(call, [&] { loader.verify(); });
  run_and_share_error(call, [&] { loader.fill_large(call.site); });
  loader.fill_small(call.site);
}

/// Collective: loads the state, notes that in the run's record, and returns the checkpoint's step.
/// `run` is that record on rank 0, and `present` is what its folder held when rank 0 picked `name`.
std::int64_t load_state(const HelperCall& call, const fs::path& checkpoint, const State& state,
                        RunFolder* run, const std::vector<CommittedCheckpoint>& present,
                        const std::string& name) {
  require_none_in_flight(call, state, true);
  StateLoader loader(Reader(checkpoint, share_manifest(call, checkpoint, state)),
                     detail::entries_of(state));
  fill_state(call, loader);
  if (run != nullptr) run->note_load(present, name, loader.manifest().foreign);
  return loader.manifest().step;
}

}  // namespace

Checkpoints::Checkpoints(ProcessGroup group, fs::path folder, CheckpointOptions options)
    : group_(std::move(group)), folder_(std::move(folder)) {
  if (folder_.empty()) throw UsageError("the checkpoints' folder has no name");
  if (options.keep < 0) throw UsageError(fmt::format("keep is {}, below 0", options.keep));
  saver_ = std::make_shared<Saver>(group_, folder_, options);
}

fs::path Checkpoints::save(std::int64_t step, const State& state, CallSite site) {
  return saver_->save({"Checkpoints::save", group_, std::move(site)}, {step, state, resumed_});
}

void Checkpoints::start_save(std::int64_t step, const State& state, CallSite site) {
  saver_->start_save({"Checkpoints::start_save", group_, std::move(site)}, {step, state, resumed_});
}

std::optional<fs::path> Checkpoints::wait(CallSite site) {
  return saver_->wait({"Checkpoints::wait", group_, std::move(site)});
}

void Checkpoints::save_if_preempted(std::int64_t step, const State& state, CallSite site) {
  const auto save_now = [&] {
    const HelperCall call("Checkpoints::save_if_preempted", group_, site);
    const auto report = [&](const std::string& text) {
      if (group_.rank() == 0) std::fprintf(stderr, "rankwise: %s\n", text.c_str());
    };
    try {
      saver_->wait(call);
    } catch (const CheckpointError& error) {
      // This is the last chance to save, so an earlier failure must not stop it.
      report(error.what());
    }
    const fs::path saved = saver_->save(call, {step, state, resumed_});
    report(fmt::format("step {} is saved in {}", step, saved.string()));
  };
  rankwise::save_if_preempted(group_, std::ref(save_now), site);
}

std::optional<std::int64_t> Checkpoints::load_latest(const State& state, CallSite site) {
  const HelperCall call("Checkpoints::load_latest", group_, std::move(site));
  saver_->wait(call);
  RunFolder* run = nullptr;
  std::vector<CommittedCheckpoint> present;
  const auto find_latest = [&]() -> std::string {
    run = &saver_->idle_run_folder(folder_);
    present = list_committed(folder_);
    if (present.empty()) require_no_checkpoint(folder_);
    return present.empty() ? "" : present.back().name();
  };
  for (std::string name = compute_on_root(call, find_latest); !name.empty();) {
    try {
      const std::int64_t step = load_state(call, folder_ / name, state, run, present, name);
      resumed_ = true;
      saver_->share_load(call);
      return step;
    } catch (const CheckpointError&) {
      // A run that is saving may have pruned it meanwhile. A newer one has then taken its place.
      name = compute_on_root(call, [&] {
        const std::string latest = find_latest();
        const bool pruned =
            std::ranges::find(present, name, &CommittedCheckpoint::name) == present.end();
        return pruned ? latest : "";
      });
      if (name.empty()) throw;
    }
  }
  return std::nullopt;
}

std::int64_t Checkpoints::load(const fs::path& checkpoint, const State& state, CallSite site) {
  const HelperCall call("Checkpoints::load", group_, std::move(site));
  saver_->wait(call);
  RunFolder* run = nullptr;
  fs::path path;
  std::vector<CommittedCheckpoint> present;
  bool in_own_folder = false;
  run_and_share_error(call, [&] {
    if (group_.rank() != 0) return;
    path = resolved(checkpoint);
    run = &saver_->idle_run_folder(path.parent_path());
    in_own_folder = path.parent_path() == resolved(folder_);
    if (is_committed_name(path)) present = list_committed(path.parent_path());
  });
  const std::int64_t step = load_state(call, checkpoint, state, run, present, path.filename());
  resumed_ |= in_own_folder;
  saver_->share_load(call);
  return step;
}

std::vector<fs::path> Checkpoints::list() const {
  std::vector<fs::path> paths;
  for (const CommittedCheckpoint& committed : list_committed(folder_))
    paths.push_back(committed.path);
  return paths;
}

void load_safetensors(const ProcessGroup& group, const fs::path& path, const State& state,
                      CallSite site) {
  const HelperCall call("load_safetensors", group, std::move(site));
  require_none_in_flight(call, state, true);
  ModelFiles model = unpack_model_files(
      compute_on_root(call, [&] { return pack_model_files(read_model_files(path)); }), path);
  const std::vector<std::string> wanted = call.gather(pack_wanted(state), 0);
  StateLoader::Entries entries;
  run_and_share_error(call, [&] {
    require_data(call, state, true);
    require_true_padding(call, wanted);
    entries = entries_in_model(model, path, state);
  });
  // Tensors that were added by name are no weights, so a wrong prefix would otherwise go unnoticed.
  int any = entries.empty() ? 0 : 1;
  call.group.allreduce(call.wrap(std::span(&any, 1)), ReduceOp::Max, call.site);
  if (any == 0) {
    run_and_share_error(call, [&] {
      const StateLoader::Entries& all = detail::entries_of(state);
      if (!all.empty()) fail_at(path, why_missing(model, all.begin()->first));
    });
  }
  StateLoader loader(Reader(path, std::move(model.manifest)), entries);
  fill_state(call, loader);
}

std::vector<std::string> safetensors_names(const fs::path& path) {
  return read_model_files(path).names();
}

}  // namespace rankwise::train
