#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <thread>

namespace rankwise::sim {

using Counter = std::function<std::uint64_t()>;
using Bark = std::function<void(std::chrono::nanoseconds waited)>;

/// A thread that barks when a counter has stood still for a while, by the wall clock. It doubles
/// its patience each time, so that a slow program is told only a few times.
std::jthread start_watchdog(std::chrono::nanoseconds patience, Counter counter, Bark bark);

}  // namespace rankwise::sim
