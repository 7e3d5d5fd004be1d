rankwise_library(sim
  src/agreement.cpp src/cost.cpp src/data.cpp src/faults.cpp src/held_puts.cpp src/matcher.cpp
  src/nccl_cost.cpp src/pattern.cpp src/poison.cpp src/race_guard.cpp src/shared_window.cpp
  src/signals.cpp src/sim.cpp src/standstill.cpp src/time.cpp src/traffic.cpp src/watchdog.cpp
  src/world.cpp)
target_link_libraries(rankwise_sim PUBLIC rankwise::core)
