// This file implements stalled_links.hpp.

#include "control/stalled_links.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace rankwise::tcp {

void StalledLinks::add(int rank, const std::vector<StalledLink>& links) {
  Links& own = links_[rank];
  for (const StalledLink& link : links) {
    own.emplace(link.peer, link);
    if (link.own_host == link.peer_host) continue;
    if (!host_pairs_.insert(std::minmax(link.own_host, link.peer_host)).second) continue;
    ++pairs_by_host_[link.own_host];
    ++pairs_by_host_[link.peer_host];
  }
}

std::optional<std::string> StalledLinks::cut_host() const {
  if (host_pairs_.size() < 2) return std::nullopt;
  for (const std::string& host : {host_pairs_.begin()->first, host_pairs_.begin()->second}) {
    if (pairs_by_host_.at(host) == host_pairs_.size()) return host;
  }
  return std::nullopt;
}

// Walking the shorter of the two lists keeps this quick both for a transfer of a rank that has many
// stalled links, and for a large group whose members have few.
std::vector<const StalledLink*> StalledLinks::links_from(int rank,
                                                         const std::set<int>& peers) const {
  std::vector<const StalledLink*> found;
  const auto own = links_.find(rank);
  if (own == links_.end()) return found;
  if (own->second.size() <= peers.size()) {
    for (const auto& [peer, link] : own->second) {
      if (peers.contains(peer)) found.push_back(&link);
    }
  } else {
    for (const int peer : peers) {
      if (own->second.contains(peer)) found.push_back(&own->second.at(peer));
    }
  }
  return found;
}

std::set<int> StalledLinks::blame(const std::set<int>& ranks) const {
  const std::optional<std::string> host = cut_host();
  std::set<int> blamed;
  for (const int rank : ranks) {
    for (const StalledLink* link : links_from(rank, ranks)) {
      if (link->own_host == host) blamed.insert(rank);
      if (link->peer_host == host) blamed.insert(link->peer);
      if (!host && links_.contains(link->peer)) blamed.insert({rank, link->peer});
    }
  }
  return blamed;
}

std::string StalledLinks::note_on_dials(const std::set<int>& blamed) const {
  for (const auto& [rank, own] : links_) {
    for (const auto& [peer, link] : own) {
      // A peer that does not answer the survey is frozen or cut off, whatever its address is.
      if (link.attempts.empty() || !links_.contains(peer)) continue;
      if (!blamed.contains(rank) && !blamed.contains(peer)) continue;
      return fmt::format(
          "\nnote: rank {} cannot be reached from rank {} ({}); the link may be cut, and if that "
          "is the wrong network, set \"tcp.interface\"",
          peer, rank, link.attempts);
    }
  }
  return "";
}

std::string StalledLinks::note(const std::set<int>& blamed) const {
  constexpr std::string_view kCause = "the link may be cut, or slow";
  if (const std::optional<std::string> host = cut_host()) {
    return fmt::format("\nnote: data is stuck between the host {} and {} others; {}{}", *host,
                       host_pairs_.size(), kCause, note_on_dials(blamed));
  }
  if (std::string dials = note_on_dials(blamed); !dials.empty()) return dials;
  std::vector<std::pair<int, int>> stalled;
  for (const int rank : blamed) {
    for (const StalledLink* link : links_from(rank, blamed)) stalled.emplace_back(rank, link->peer);
  }
  if (stalled.empty()) return "";
  return fmt::format(
      "\nnote: what rank {} sent has not been acknowledged by rank {}{}; {}", stalled.front().first,
      stalled.front().second,
      stalled.size() == 1 ? "" : fmt::format(", and likewise on {} more", stalled.size() - 1),
      kCause);
}

}  // namespace rankwise::tcp
