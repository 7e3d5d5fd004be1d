rankwise_library(core
  src/access.cpp src/algorithms.cpp src/allocation.cpp src/batch.cpp src/call_table.cpp
  src/calls.cpp src/choices.cpp src/cluster.cpp src/cluster_json.cpp src/comm_handle.cpp
  src/config.cpp src/config_json.cpp src/config_print.cpp src/diagnosis.cpp src/digraph.cpp
  src/direct_algorithms.cpp src/dissent.cpp src/envelope.cpp src/finite.cpp src/groups.cpp
  src/helper_call.cpp src/json_text.cpp src/json_value.cpp src/launcher.cpp src/ledger.cpp
  src/log.cpp src/member.cpp src/mesh.cpp src/neighbours.cpp src/object.cpp src/peer_memory.cpp
  src/primitive.cpp src/print.cpp src/process_group.cpp src/queued_collective.cpp src/random.cpp
  src/rank.cpp src/rank_windows.cpp src/referee.cpp src/require_same.cpp src/rounds.cpp
  src/same_object.cpp src/scalars.cpp src/signature.cpp src/slots.cpp src/split.cpp src/staging.cpp
  src/stalls.cpp src/symmetric.cpp src/text_file.cpp src/this_rank.cpp src/trace_file.cpp
  src/trace_json.cpp src/trace_writer.cpp src/tracer.cpp src/tree_algorithms.cpp src/tuning.cpp
  src/units.cpp src/venue.cpp src/wait_graph.cpp src/window.cpp src/window_keeper.cpp
  src/window_server.cpp src/with_collectives.cpp src/with_windows.cpp)
target_link_libraries(rankwise_core PUBLIC rankwise::tensor nlohmann_json::nlohmann_json
  PRIVATE spdlog::spdlog $<BUILD_INTERFACE:Boost::headers>)

set(preset_texts "")
foreach(name h100 a100 b200 gh200 aws-p5 pcie5 ethernet)
  set(file ${PROJECT_SOURCE_DIR}/configs/clusters/${name}.json)
  file(READ ${file} text)
  string(APPEND preset_texts "{\"${name}\", R\"json(${text})json\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
endforeach()
configure_file(src/preset_texts.hpp.in generated/preset_texts.hpp @ONLY)
target_include_directories(rankwise_core SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
