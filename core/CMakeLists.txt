rankwise_library(core
  src/access.cpp src/algorithms.cpp src/batch.cpp src/call_table.cpp src/calls.cpp src/cluster.cpp
  src/cluster_json.cpp src/comm_handle.cpp src/config.cpp src/config_json.cpp src/config_print.cpp
  src/diagnosis.cpp src/digraph.cpp src/direct_algorithms.cpp src/envelope.cpp src/finite.cpp
  src/json_value.cpp src/launcher.cpp src/ledger.cpp src/log.cpp src/member.cpp src/primitive.cpp
  src/process_group.cpp src/queued_collective.cpp src/rank.cpp src/require_same.cpp src/rounds.cpp
  src/signature.cpp src/slots.cpp src/split.cpp src/staging.cpp src/stalls.cpp src/trace_file.cpp
  src/trace_json.cpp src/trace_writer.cpp src/tracer.cpp src/tree_algorithms.cpp src/tuning.cpp
  src/units.cpp src/venue.cpp src/wait_graph.cpp src/with_collectives.cpp)
target_link_libraries(rankwise_core
  PUBLIC rankwise::tensor
  PRIVATE spdlog::spdlog $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

set(preset_texts "")
foreach(name h100 a100 b200 gh200 aws-p5 pcie5 ethernet)
  set(file ${PROJECT_SOURCE_DIR}/configs/clusters/${name}.json)
  file(READ ${file} text)
  string(APPEND preset_texts "{\"${name}\", R\"json(${text})json\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
endforeach()
configure_file(src/preset_texts.hpp.in generated/preset_texts.hpp @ONLY)
target_include_directories(rankwise_core SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
