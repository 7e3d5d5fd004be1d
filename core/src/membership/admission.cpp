// Implements admission.hpp.

#include "membership/admission.hpp"

#include <fmt/format.h>

#include "config/mesh_axes.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise::detail {

Admission::Admission(const Config& config, Time patience)
    : founders_(config.world_size.value_or(1)), patience_(patience) {
  const Config::Elastic sizes = config.elastic.value_or(Config::Elastic());
  settings_ =
      fmt::format("backend {}, seed {}, mesh {}, min_size {}, max_size {};", quote(config.backend),
                  config.seed, axes_text(config.mesh), sizes.min_size,
                  sizes.max_size ? std::to_string(*sizes.max_size) : "none");
}

std::string Admission::settings(bool of_founder) const {
  return of_founder ? fmt::format("{} world_size {}", settings_, founders_) : settings_;
}

std::optional<Decision> Admission::find_refusal(const MembershipMessage& hello, bool from_founder,
                                                int own_id) const {
  const std::string own = settings(from_founder);
  if (from_founder ? hello.settings == own : hello.settings.starts_with(own)) return std::nullopt;
  const std::string sender =
      from_founder ? fmt::format("member {}", hello.from.id) : "the newcomer";
  return Decision{
      .kind = Decision::Kind::Failed,
      .reason = fmt::format("the processes' configs differ\n  member {} has {}\n  {} has {}",
                            own_id, own, sender, hello.settings),
      .bad_config = true};
}

void Admission::add(const std::string& address, Time now) {
  if (!newcomers_.insert_or_assign(address, now).second) return;
  std::erase_if(newcomers_, [&](const auto& entry) { return now - entry.second >= patience_; });
}

std::vector<std::string> Admission::waiting(Time now) const {
  std::vector<std::string> addresses;
  for (const auto& [address, heard] : newcomers_) {
    if (now - heard < patience_) addresses.push_back(address);
  }
  return addresses;
}

}  // namespace rankwise::detail
