// Formats a summary for `rankwise report --json`. Programs read the keys, so their names stay. Each
// key is always there; one without a value is null, or an empty list. Only the idle time is left
// out of a run without virtual GPUs.

#include <cstdint>

#include "report/summary.hpp"
#include "util/json_output.hpp"

namespace rankwise::cli {

std::string summary_json(const Summary& summary) {
  JsonOutput json{{"world_size", summary.world_size},
                  {"backend", summary.backend},
                  {"time_s", summary.time},
                  {"failure", nullptr},
                  {"missing_ranks", summary.missing_ranks},
                  {"unfinished_ranks", summary.unfinished_ranks},
                  {"truncated_ranks", summary.truncated_ranks},
                  {"breakdown", JsonOutput::object()},
                  {"ranks", JsonOutput::array()},
                  {"sites", JsonOutput::array()},
                  {"kernels", JsonOutput::array()},
                  {"spans", JsonOutput::array()},
                  {"peak_memory", nullptr},
                  {"straggler", nullptr}};
  if (!summary.failure.empty()) json["failure"] = summary.failure;
  for (const Summary::Part& part : summary.parts) {
    json["breakdown"][std::string(part.key)] = {{"mean_s", part.mean},
                                                {"share", part.share},
                                                {"most_s", part.most},
                                                {"most_rank", part.most_rank}};
  }
  for (const auto& [rank, time] : summary.ranks) {
    json["ranks"].push_back({{"rank", rank},
                             {"compute_s", time.compute},
                             {"exposed_s", time.exposed()},
                             {"waiting_s", time.waiting},
                             {"moving_s", time.moving},
                             {"hidden_s", time.hidden}});
    if (summary.has_virtual_gpus) json["ranks"].back()["idle_s"] = time.idle;
  }
  for (const Summary::Site& site : summary.sites) {
    json["sites"].push_back({{"site", site.site},
                             {"call", site.call},
                             {"tensors", site.tensors},
                             {"count", site.count},
                             {"bytes", site.bytes},
                             {"exposed_s", site.exposed},
                             {"waiting_s", site.waiting},
                             {"hidden_s", site.hidden},
                             {"algorithm", site.algorithm}});
  }
  for (const Summary::Kernel& kernel : summary.kernels) {
    json["kernels"].push_back({{"site", kernel.site},
                               {"name", kernel.name},
                               {"count", kernel.count},
                               {"bytes", kernel.bytes},
                               {"each_s", kernel.each},
                               {"total_s", kernel.total}});
  }
  for (const Summary::Span& span : summary.spans)
    json["spans"].push_back({{"name", span.name}, {"host_s", span.host}, {"gpu_s", span.gpu}});
  if (const auto& peak = summary.peak_memory)
    json["peak_memory"] = {{"bytes", static_cast<std::uint64_t>(peak->bytes)},
                           {"rank", peak->rank}};
  if (const auto& late = summary.straggler)
    json["straggler"] = {{"rank", late->rank}, {"mean_wait_s", late->cost}, {"site", late->site}};
  return json_text(json);
}

}  // namespace rankwise::cli
