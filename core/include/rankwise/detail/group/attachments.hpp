// Lets the helpers and the layers above core keep an object for as long as a rank's world lives, or
// a member of an elastic job. Only the rank's thread may use it.

#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>

#include "rankwise/process_group.hpp"

namespace rankwise::detail {

/// Holds objects of any type, each under a key that its user chooses.
class Attachments {
 public:
  /// Returns the object under `key`, which the first call makes from `arguments`. All calls with
  /// that key must name the same type.
  template <class T, class... Arguments>
  std::shared_ptr<T> get(const std::string& key, Arguments&&... arguments) {
    if (!contains(key)) objects_[key] = std::make_shared<T>(std::forward<Arguments>(arguments)...);
    return std::static_pointer_cast<T>(objects_.at(key));
  }

  bool contains(const std::string& key) const { return objects_.contains(key); }
  void clear() { objects_.clear(); }

 private:
  std::map<std::string, std::shared_ptr<void>> objects_;
};

/// Returns the attachments of the group's rank, which are cleared when the world ends.
Attachments& attachments_of(const ProcessGroup& group);

}  // namespace rankwise::detail
