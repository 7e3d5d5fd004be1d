rankwise_library(core
  src/access.cpp src/algorithms.cpp src/batch.cpp src/calls.cpp src/comm_handle.cpp src/config.cpp
  src/config_json.cpp src/diagnosis.cpp src/envelope.cpp src/member.cpp src/primitive.cpp
  src/process_group.cpp src/rank.cpp src/rounds.cpp src/signature.cpp src/slots.cpp src/split.cpp
  src/units.cpp src/with_collectives.cpp)
target_link_libraries(rankwise_core
  PUBLIC rankwise::tensor
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
