rankwise_library(core
  src/access.cpp src/algorithms.cpp src/batch.cpp src/call_table.cpp src/calls.cpp
  src/comm_handle.cpp src/config.cpp src/config_json.cpp src/config_print.cpp src/diagnosis.cpp
  src/digraph.cpp src/direct_algorithms.cpp src/envelope.cpp src/finite.cpp src/launcher.cpp
  src/ledger.cpp src/member.cpp src/primitive.cpp src/process_group.cpp
  src/queued_collective.cpp src/rank.cpp src/require_same.cpp src/rounds.cpp src/signature.cpp
  src/slots.cpp src/split.cpp src/staging.cpp src/stalls.cpp
  src/tree_algorithms.cpp src/units.cpp src/venue.cpp src/wait_graph.cpp src/with_collectives.cpp)
target_link_libraries(rankwise_core
  PUBLIC rankwise::tensor
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
