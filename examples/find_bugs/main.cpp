// This program makes classic mistakes of distributed programs, and prints the error that the
// simulator reports for each.
//
//   find_bugs          all of them
//   find_bugs NAME     one
//
// The program fails if a mistake goes unnoticed, or if a fix does not work.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "gallery.hpp"

namespace {

struct Mistake {
  std::string_view name;
  void (*run)(bool fixed);
};

constexpr std::array<Mistake, 22> kGallery{{{"both_send_first", both_send_first},
                                            {"ring_of_receives", ring_of_receives},
                                            {"uneven_batches", uneven_batches},
                                            {"crossed_groups", crossed_groups},
                                            {"swapped_calls", swapped_calls},
                                            {"guessed_counts", guessed_counts},
                                            {"reused_buffer", reused_buffer},
                                            {"early_read", early_read},
                                            {"drifting_replicas", drifting_replicas},
                                            {"skipped_step", skipped_step},
                                            {"lucky_timing", lucky_timing},
                                            {"torn_checkpoint", torn_checkpoint},
                                            {"slow_loader", slow_loader},
                                            {"missing_wait", missing_wait},
                                            {"overwritten_buffer", overwritten_buffer},
                                            {"wrong_stream", wrong_stream},
                                            {"stale_event", stale_event},
                                            {"early_copy", early_copy},
                                            {"undeclared_tensor", undeclared_tensor},
                                            {"wait_before_send", wait_before_send},
                                            {"early_synchronize", early_synchronize},
                                            {"out_of_memory", out_of_memory}}};

std::optional<std::string> error_of(const Mistake& mistake, bool fixed) {
  try {
    mistake.run(fixed);
    return std::nullopt;
  } catch (const rankwise::Error& error) {
    return error.what();
  }
}

bool show(const Mistake& mistake) {
  const std::optional<std::string> found = error_of(mistake, /*fixed=*/false);
  const std::optional<std::string> left = error_of(mistake, /*fixed=*/true);
  fmt::print("{}\n", found.value_or("The mistake went unnoticed."));
  if (left) fmt::print("The fix does not work: {}\n", *left);
  return found && !left;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc == 1) {
    bool all_good = true;
    for (const Mistake& mistake : kGallery) {
      fmt::print("== {}\n", mistake.name);
      all_good = show(mistake) && all_good;
      fmt::print("\n");
    }
    return all_good ? 0 : 1;
  }
  const auto* mistake = std::ranges::find(kGallery, argv[1], &Mistake::name);
  if (argc == 2 && mistake != kGallery.end()) return show(*mistake) ? 0 : 1;
  fmt::print(stderr, "usage: find_bugs [NAME], where NAME is one of:\n");
  for (const Mistake& known : kGallery) fmt::print(stderr, "  {}\n", known.name);
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "find_bugs: %s\n", error.what());
  return 1;
}
