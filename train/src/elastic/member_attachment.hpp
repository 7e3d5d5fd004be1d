// Lets any code in train/ keep an object for as long as a member of an elastic job lives. Only the
// member's thread may use it.
#pragma once

#include <memory>
#include <string>

#include "rankwise/detail/group/elastic_member.hpp"

namespace rankwise::train {

/// Returns the member's object under `key`, which the first call makes.
template <class T>
std::shared_ptr<T> member_attachment(detail::ElasticMember& member, const std::string& key) {
  std::shared_ptr<void>& attached = member.attachments[key];
  if (!attached) attached = std::make_shared<T>();
  return std::static_pointer_cast<T>(attached);
}

}  // namespace rankwise::train
