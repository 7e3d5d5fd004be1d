#pragma once

#include <array>
#include <rankwise/rankwise.hpp>
#include <string>

namespace rankwise::test {

inline constexpr std::array kWorldSizes{1, 2, 3, 5, 8};

/// Besides the built-in backends, knows "sim-transfers": the collectives that core builds from
/// transfers, over the simulator's strict send and recv.
Config world_of(const std::string& backend, int size);

/// A world of the backend that the command line chose with --backend=NAME.
Config world_of(int size);
void choose_backend(std::string name);

/// The backend under test has a virtual clock.
bool simulated();

}  // namespace rankwise::test
