rankwise_library(sim
  src/agreement.cpp src/cost.cpp src/data.cpp src/matcher.cpp src/race_guard.cpp src/sim.cpp
  src/world.cpp)
target_link_libraries(rankwise_sim PUBLIC rankwise::core)
