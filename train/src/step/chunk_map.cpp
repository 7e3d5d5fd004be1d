// Implements ChunkSet and ChunkMap.

#include "step/chunk_map.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "rankwise/detail/text.hpp"

namespace rankwise::train {

void ChunkSet::add(const ChunkSet& other) {
  for (std::size_t chunk = 0; chunk < members_.size(); ++chunk) {
    if (other.members_[chunk]) add(chunk);
  }
}

int ChunkSet::lowest() const {
  return static_cast<int>(std::find(members_.begin(), members_.end(), true) - members_.begin());
}

ChunkMap::ChunkMap(std::span<const ChunkNames> chunks, std::span<const ModelParameter> model,
                   const detail::HelperCall& call)
    : chunks_(std::max<std::size_t>(chunks.size(), 1)) {
  std::map<std::string_view, ChunkSet> listed;
  std::set<std::string_view> written;
  for (std::size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    written.insert(chunks[chunk].forward_gradients.begin(), chunks[chunk].forward_gradients.end());
    if (chunks_ == 1) break;
    for (const std::string& name : chunks[chunk].parameters)
      listed.try_emplace(name, chunks_, false).first->second.add(chunk);
  }
  for (const ModelParameter& parameter : model) {
    const auto found = listed.find(parameter.name);
    users_.push_back(found != listed.end() ? found->second : ChunkSet(chunks_, chunks_ == 1));
    written_forward_.push_back(written.contains(parameter.name));
    if (!parameter.used || !users_.back().empty()) continue;
    call.refuse(
        fmt::format("no chunk lists {}; add that name to the `parameters` of each Stage "
                    "that uses it",
                    detail::quote(parameter.name)));
  }
}

ChunkSet ChunkMap::join(std::span<const std::size_t> parameters) {
  ChunkSet all(chunks_, false);
  for (const std::size_t parameter : parameters) all.add(users_[parameter]);
  if (all.empty()) all = ChunkSet(chunks_, true);
  for (const std::size_t parameter : parameters) users_[parameter] = all;
  return all;
}

}  // namespace rankwise::train
