// Implements ElasticRun. Members may reach the folder by different paths, so each remembers it
// under its own.

#include "checkpoint/folder/elastic_run.hpp"

#include "parameters/packing.hpp"
#include "rankwise/detail/group/elastic_member.hpp"
#include "util/collective_errors.hpp"

namespace rankwise::train {

std::string ElasticRun::Remembered::packed() const {
  return Packer().number(version).text(id).number(first_generation).text(knowledge).bytes;
}

ElasticRun::Remembered ElasticRun::Remembered::unpacked(std::string_view bytes) {
  Unpacker in{bytes};
  return {in.number(), in.text(), in.number(), in.text()};
}

ElasticRun::ElasticRun(const detail::HelperCall& call, detail::ElasticMember& member,
                       const fs::path& folder, const std::function<RunFolder&()>& run_on_root) {
  run_and_share_error(call, [&] {
    remembered_ = member.attachments.get<Remembered>("checkpoints " + resolved(folder).string());
  });
  const int generation = member.view().number;
  const std::vector<std::string> all = call.gather(remembered_->packed(), 0);
  *remembered_ = Remembered::unpacked(compute_on_root(call, [&] {
    Remembered latest;
    for (const std::string& bytes : all) {
      Remembered one = Remembered::unpacked(bytes);
      if (one.version > latest.version) latest = std::move(one);
    }
    if (latest.version == 0) latest = {1, random_suffix(), generation};
    run_on_root().join_run({latest.id, generation}, latest.first_generation < generation,
                           latest.knowledge);
    return latest.packed();
  }));
  // Rank 0 may use the id only once every member that might survive it has the id.
  call.group.barrier(call.site);
}

void ElasticRun::share_load(const detail::HelperCall& call,
                            const std::function<RunFolder&()>& run_on_root) {
  remembered_->knowledge = compute_on_root(call, [&] { return run_on_root().knowledge(); });
  ++remembered_->version;
}

}  // namespace rankwise::train
