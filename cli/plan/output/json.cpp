// Implements result_json() of output.hpp. Programs read the keys, so their names stay. A
// layout's keys begin with the columns of the CSV in tables.cpp.

#include <cstdint>

#include "plan/output/output.hpp"
#include "util/json_output.hpp"

namespace rankwise::plan {
namespace {

cli::JsonOutput prediction_json(const Prediction& prediction) {
  const auto& [layout, time, memory, fits, mfu] = prediction;
  cli::JsonOutput json{{"dp", layout.dp},
                       {"tp", layout.tp},
                       {"pp", layout.pp},
                       {"vpp", layout.vpp},
                       {"cp", layout.cp},
                       {"ep", layout.ep},
                       {"zero", layout.zero},
                       {"micro_batch", layout.micro_batch},
                       {"recompute", to_string(layout.recompute)},
                       {"step_s", time.seconds},
                       {"mfu", mfu},
                       {"memory_GiB", memory.allocated() / kGiB},
                       {"fits", fits},
                       {"reserved_GiB", memory.reserved() / kGiB}};
  for (int activity = 0; activity < kActivities; ++activity)
    json[std::string(kActivityNames[activity]) + "_s"] = time.parts[activity];
  for (int part = 0; part < kMemoryParts; ++part)
    json[std::string(kMemoryPartNames[part]) + "_GiB"] = memory.parts[part] / kGiB;
  json["overhead_GiB"] = memory.overhead() / kGiB;
  json["needed_GiB"] = memory.needed() / kGiB;
  json["stage"] = memory.stage;
  return json;
}

}  // namespace

std::string result_json(std::string_view model, std::string_view cluster, const Training& training,
                        const SearchResult& result) {
  const double parameters = count_parameters(training.model);
  cli::JsonOutput json{{"model", model},
                       {"cluster", cluster},
                       {"parameters", parameters},
                       {"gpus", training.gpus},
                       {"seq", training.seq},
                       {"batch", training.batch},
                       {"gpu_memory_GiB", static_cast<double>(training.cluster.gpu.memory) / kGiB},
                       {"possible_layouts", result.possible},
                       {"fitting_layouts", result.fitting},
                       {"least_needed_GiB", result.least_needed / kGiB},
                       {"layouts", cli::JsonOutput::array()}};
  // A count is printed without a decimal point, unless it is too large for an integer.
  if (parameters < 0x1p63) json["parameters"] = static_cast<std::int64_t>(parameters);
  for (const Prediction& one : result.best) json["layouts"].push_back(prediction_json(one));
  return cli::json_text(json);
}

}  // namespace rankwise::plan
