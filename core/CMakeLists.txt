rankwise_library(core
  src/util/choices.cpp src/util/descriptor_limit.cpp src/util/json_text.cpp src/util/lock_file.cpp
    src/util/text_file.cpp
    src/util/units.cpp
  src/config/cluster.cpp src/config/cluster_json.cpp src/config/config.cpp
    src/config/config_json.cpp src/config/config_print.cpp src/config/ignored_checks.cpp
    src/config/job_id.cpp src/config/json_value.cpp src/config/launcher.cpp src/config/mesh_axes.cpp
    src/config/address.cpp src/config/gpu_tuning.cpp src/config/launcher_files.cpp
    src/config/rendezvous.cpp src/config/tuning.cpp
  src/operation/access.cpp src/operation/partition.cpp src/operation/signature.cpp
    src/operation/split.cpp src/operation/training_checks.cpp src/operation/transfer.cpp
    src/operation/window.cpp
  src/diagnosis/call_errors.cpp src/diagnosis/call_table.cpp src/diagnosis/deadlock_detector.cpp
    src/diagnosis/digraph.cpp src/diagnosis/finite_check.cpp src/diagnosis/flight_recorder.cpp
    src/diagnosis/hang_analysis.cpp src/diagnosis/running_clock.cpp src/diagnosis/snapshots.cpp
    src/diagnosis/wait_graph.cpp
  src/membership/admission.cpp src/membership/generation.cpp src/membership/leader.cpp
    src/membership/membership.cpp
  src/backend/compare_configs.cpp src/backend/envelope.cpp src/backend/primitive.cpp
    src/backend/staging.cpp src/backend/window_server.cpp src/backend/with_windows.cpp
  src/collectives/algorithms.cpp src/collectives/all_pairs_algorithms.cpp
    src/collectives/direct_algorithms.cpp src/collectives/hierarchical_reduce.cpp
    src/collectives/queued_collective.cpp src/collectives/rounds.cpp
    src/collectives/tree_algorithms.cpp src/collectives/with_collectives.cpp
  src/trace/call_record.cpp src/trace/stream_rows.cpp
    src/trace/event_list.cpp src/trace/log.cpp src/trace/trace_file.cpp src/trace/trace_header.cpp
    src/trace/trace_json.cpp src/trace/trace_writer.cpp src/trace/tracer.cpp
  src/group/batch.cpp src/group/call_observer.cpp src/group/calls.cpp src/group/comm_handle.cpp
    src/group/elastic_member.cpp src/group/failure_check.cpp src/group/gpu_calls.cpp
    src/group/graph_launch_check.cpp src/group/memory_in_flight.cpp
    src/group/internal_group.cpp src/group/member.cpp src/group/print.cpp
    src/group/process_group.cpp src/group/rank.cpp src/group/rank_end.cpp src/group/rank_gpu.cpp
    src/group/rank_lock.cpp src/group/rank_trace.cpp src/group/rank_windows.cpp
    src/group/this_rank.cpp src/group/window_registry.cpp
  src/helpers/elastic.cpp src/helpers/groups.cpp
    src/helpers/helper_call.cpp src/helpers/mesh.cpp
    src/helpers/neighbours.cpp src/helpers/norm.cpp src/helpers/object.cpp src/helpers/random.cpp
    src/helpers/preempted_exit.cpp src/helpers/preemption.cpp src/helpers/preemption_signals.cpp
    src/helpers/replica_comparison.cpp src/helpers/require_same.cpp
    src/helpers/require_same_object.cpp src/helpers/scalars.cpp
  src/symmetric/allocation.cpp src/symmetric/peer_memory.cpp src/symmetric/symmetric.cpp)
target_link_libraries(rankwise_core PUBLIC rankwise::tensor nlohmann_json::nlohmann_json
  PRIVATE Iconv::Iconv spdlog::spdlog $<BUILD_INTERFACE:Boost::headers>)

# A preset comes after the one that it is "like", which calibrate then prefers.
set(preset_texts "")
foreach(name h100 a100 h200 a100-40 b200 gh200 aws-p5 pcie5 ethernet)
  set(file ${PROJECT_SOURCE_DIR}/configs/clusters/${name}.json)
  file(READ ${file} text)
  string(APPEND preset_texts "{\"${name}\", R\"json(${text})json\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
endforeach()
configure_file(src/config/preset_texts.hpp.in generated/preset_texts.hpp @ONLY)
target_include_directories(rankwise_core SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
