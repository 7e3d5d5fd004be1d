rankwise_library(nccl
  src/nccl.cpp src/nccl_rank.cpp
  src/launch/launch_barrier.cpp src/launch/launch_plan.cpp src/launch/launch_queue.cpp
    src/launch/launch_thread.cpp src/launch/launcher.cpp src/launch/nccl_commands.cpp
    src/launch/peer_copy.cpp src/launch/submissions.cpp
  src/library/await_at_exit.cpp src/library/communicator.cpp src/library/communicators.cpp
    src/library/library.cpp src/library/peer_info.cpp src/library/registered_buffer.cpp
  src/ordering/call_checker.cpp src/ordering/collective_check.cpp src/ordering/early_launch.cpp
    src/ordering/launch_handshake.cpp src/ordering/launch_order.cpp
  src/progress/check_status.cpp src/progress/gpu_clock.cpp src/progress/launch_tracker.cpp
    src/progress/watchdog.cpp)
target_link_libraries(rankwise_nccl PUBLIC rankwise::core PRIVATE rankwise::tcp)

if(rankwise_has_nccl)
  # Only its header is needed here. The library is loaded when a world asks for it.
  find_library(RANKWISE_NCCL_LIBRARY NAMES libnccl.so.2 HINTS ${RANKWISE_NCCL_INCLUDE_DIR}/../lib)
  target_sources(rankwise_nccl PRIVATE src/library/real_library.cpp)
  target_compile_definitions(rankwise_nccl PRIVATE
    RANKWISE_NCCL_FALLBACK="$<$<BOOL:${RANKWISE_NCCL_LIBRARY}>:${RANKWISE_NCCL_LIBRARY}>")
  target_include_directories(rankwise_nccl SYSTEM PRIVATE
    ${RANKWISE_NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(rankwise_nccl PRIVATE ${CMAKE_DL_LIBS})
endif()
