// Makes all generations of an elastic job one run in a folder of checkpoints. Rank 0's RunFolder
// ends with its world, and rank 0 may be lost, so every member remembers what the next one needs.
// Only Saver uses this class, on the member's thread.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "checkpoint/folder/run_folder.hpp"
#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"

namespace rankwise::train {

/// The run has a random id, which is written into its manifests and the name of its lock. A later
/// generation recognizes the run's saves by that id, so the members need be told only of loads.
class ElasticRun {
 public:
  /// Collective: passes the latest that any member remembers of `folder` to all members, and to the
  /// RunFolder that `run_on_root` returns on rank 0.
  ElasticRun(const detail::HelperCall& call, detail::ElasticMember& member, const fs::path& folder,
             const std::function<RunFolder&()>& run_on_root);

  /// Collective: tells all members what rank 0's RunFolder knows after a load.
  void share_load(const detail::HelperCall& call, const std::function<RunFolder&()>& run_on_root);

 private:
  struct Remembered {
    std::int64_t version = 0;  // It is 0 until the member has been told of the run.
    std::string id;
    std::int64_t first_generation = 0;
    std::string knowledge;

    std::string packed() const;
    static Remembered unpacked(std::string_view bytes);
  };

  std::shared_ptr<Remembered> remembered_;
};

}  // namespace rankwise::train
