// The forms in which `rankwise plan` gives its result. Only plan.cpp and tests use them.

#pragma once

#include <span>
#include <string>

#include "plan/search.hpp"

namespace rankwise::plan {

constexpr double kGiB = 1 << 30;

/// Returns three tables for a terminal: the layouts, their time and their memory.
std::string tables_text(std::span<const Prediction> predictions);
std::string csv_text(std::span<const Prediction> predictions);
/// Returns the document of --json. `model` and `cluster` are the names that the user gave.
std::string result_json(std::string_view model, std::string_view cluster, const Training& training,
                        const SearchResult& result);
/// Draws a bar of time and a bar of memory for each layout.
std::string picture_svg(std::string_view title, const Cluster& cluster,
                        std::span<const Prediction> predictions);
/// Returns one step of the layout in Chrome's trace format, which Perfetto reads. Throws a
/// UsageError if the step is too large for that.
std::string trace_json(const Training& training, const Layout& layout);

}  // namespace rankwise::plan
