// Replicas are compared by their hashes. Only when those differ does data travel, and then no
// member but the first holds anything for each rank, so that memory stays linear in a simulated
// world.

#include "rankwise/require_same.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "call_table.hpp"
#include "rankwise/detail/diagnosis.hpp"
#include "rankwise/detail/host_only.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise {
namespace {

constexpr std::size_t kMaxLines = 8;

/// How one member's replica differs from the most common one.
struct Finding {
  std::int64_t index = -1;  // Where the values first differ, if they were compared.
  std::array<char, 120> text{};
};

std::span<std::uint8_t> bytes_of(const Tensor& tensor) {
  return {static_cast<std::uint8_t*>(tensor.data()), tensor.data() == nullptr ? 0 : tensor.bytes()};
}

/// Collectives on plain values, at the caller's line.
struct Talk {
  const ProcessGroup& group;
  const CallSite& site;

  template <class T>
  static Tensor view(std::span<T> values) {
    return Tensor::wrap(values.data(), {values.size_bytes()}, DType::UInt8, Device::cpu())
        .named("require_same");
  }

  /// On member 0 only.
  template <class T>
  std::vector<T> gather(T value) const {
    std::vector<T> all(group.rank() == 0 ? group.size() : 0);
    group.gather(view(std::span(&value, 1)), view(std::span(all)), 0, site);
    return all;
  }

  template <class List>
  void broadcast(List& list, int root = 0) const {
    std::size_t size = list.size();
    group.broadcast(view(std::span(&size, 1)), root, site);
    list.resize(size);
    group.broadcast(view(std::span(list)), root, site);
  }
};

/// The lowest member of the largest party.
int most_common(const std::vector<std::uint64_t>& hashes) {
  std::map<std::uint64_t, int> counts;
  for (const std::uint64_t hash : hashes) ++counts[hash];
  return static_cast<int>(
      std::ranges::max_element(hashes, {}, [&](std::uint64_t hash) { return counts[hash]; }) -
      hashes.begin());
}

Finding finding_of(std::int64_t index, std::string_view text) {
  Finding finding{index};
  text.copy(finding.text.data(), finding.text.size() - 1);
  return finding;
}

Finding compare_values(const Talk& talk, const Tensor& own, int leader) {
  const Tensor usual = own.clone();
  talk.group.broadcast(Talk::view(bytes_of(usual)), leader, talk.site);
  const std::span<const std::uint8_t> bytes = bytes_of(own);
  const auto at = std::ranges::mismatch(bytes, bytes_of(usual)).in1;
  if (at == bytes.end()) return {};
  const auto index = (at - bytes.begin()) / static_cast<std::int64_t>(size_of(own.dtype()));
  const std::string mine = detail::element_text(own, index);
  const std::string theirs = detail::element_text(usual, index);
  return finding_of(index, mine == theirs
                               ? fmt::format("index {} is {}, but with other bits", index, mine)
                               : fmt::format("index {} is {}, not {}", index, mine, theirs));
}

Finding compare_layouts(const Talk& talk, const std::string& own, int leader) {
  std::string usual = own;
  talk.broadcast(usual, leader);
  return own == usual ? Finding() : finding_of(-1, fmt::format("{}, not {}", own, usual));
}

MismatchError report(const Talk& talk, const Tensor& tensor, const std::vector<Finding>& findings) {
  std::map<std::pair<std::int64_t, std::string>, std::vector<int>> parties;
  std::vector<int> usual;
  std::vector<int> blamed;
  for (int member = 0; member < std::ssize(findings); ++member) {
    const int rank = talk.group.global_rank(member);
    const auto& [index, text] = findings[member];
    (text.front() == '\0' ? usual : blamed).push_back(rank);
    if (text.front() != '\0') parties[{index, text.data()}].push_back(rank);
  }

  std::vector<std::tuple<std::int64_t, std::vector<int>, std::string>> sorted;
  sorted.reserve(parties.size());
  for (const auto& [finding, ranks] : parties)
    sorted.emplace_back(finding.first, detail::sorted_set(ranks), finding.second);
  std::ranges::sort(sorted);
  std::vector<std::pair<std::string, std::string>> lines;
  for (const auto& [index, ranks, finding] : sorted) {
    if (lines.size() < kMaxLines) lines.emplace_back(detail::format_ranks(ranks), finding);
  }
  std::size_t width = 0;
  for (const auto& line : lines) width = std::max(width, line.first.size());
  std::string text =
      fmt::format("mismatch: {} {} from {} in {}, at {}", detail::name_ranks(blamed),
                  blamed.size() == 1 ? "differs" : "differ", detail::name_ranks(usual),
                  to_string(tensor), detail::site_text(talk.site));
  for (const auto& [ranks, finding] : lines) {
    text += fmt::format("\n  {:{}}  {}", ranks, width, finding);
  }
  if (parties.size() > kMaxLines) {
    text += fmt::format("\n  ... and {} more lines", parties.size() - kMaxLines);
  }
  text += "\nhint: look for a seed, an input or an update that differs by rank, or a missing wait";

  // Without a majority, nothing says which side is wrong.
  if (blamed.size() >= usual.size()) blamed.insert(blamed.end(), usual.begin(), usual.end());
  return MismatchError(text, detail::sorted_set(blamed));
}

void compare_replicas(const ProcessGroup& group, const Tensor& tensor, const CallSite& site) {
  const std::string layout = to_string(tensor.named(""));
  const std::uint64_t layout_hash = std::hash<std::string>()(layout);
  const std::uint64_t value_hash = detail::fingerprint(tensor);

  // The maximum of the complements is the complement of the minimum.
  std::array most{layout_hash, ~layout_hash, value_hash, ~value_hash};
  group.allreduce(Tensor::wrap(std::span(most)).named("require_same"), ReduceOp::Max, site);
  const bool same_layout = most[0] == ~most[1];
  if (same_layout && most[2] == ~most[3]) return;

  const Talk talk{group, site};
  std::vector leader{most_common(talk.gather(same_layout ? value_hash : layout_hash))};
  talk.broadcast(leader);
  const std::vector<Finding> findings =
      talk.gather(same_layout ? compare_values(talk, tensor, leader.front())
                              : compare_layouts(talk, layout, leader.front()));
  std::string text;
  std::vector<int> blamed;
  if (group.rank() == 0) {
    const MismatchError error = report(talk, tensor, findings);
    text = error.what();
    blamed = error.ranks();
  }
  talk.broadcast(text);
  talk.broadcast(blamed);
  try {
    group.barrier(
        site);  // The first member to throw may end the world, but not before all know why.
  } catch (const PeerError&) {  // NOLINT(bugprone-empty-catch): that member has thrown already.
  }
  throw MismatchError(text, std::move(blamed));
}

}  // namespace

void require_same(const ProcessGroup& group, const Tensor& tensor, CallSite site) {
  compare_replicas(detail::host_only(group), detail::on_host(tensor), site);
}

}  // namespace rankwise
