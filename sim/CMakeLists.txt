rankwise_library(sim
  src/sim.cpp
  src/checks/mismatch_check.cpp src/checks/poison.cpp src/checks/race_guard.cpp
  src/elastic/elastic_job.cpp src/elastic/membership_network.cpp
  src/gpu/access.cpp src/gpu/access_history.cpp src/gpu/framework_gpu.cpp
    src/gpu/gpu_memory.cpp src/gpu/kernel_time.cpp
    src/gpu/race_detector.cpp src/gpu/region.cpp src/gpu/running_bodies.cpp src/gpu/timeline.cpp
    src/gpu/virtual_gpu.cpp src/gpu/virtual_gpu_calls.cpp src/gpu/virtual_graph.cpp
    src/gpu/with_streams.cpp
  src/kernels/compute_operators.cpp src/kernels/kernel_cost.cpp src/kernels/memory_operators.cpp
    src/kernels/operands.cpp src/kernels/operator_cost.cpp
  src/matching/absent_members.cpp src/matching/data_movement.cpp src/matching/matcher.cpp
    src/matching/mirrors.cpp
  src/network/cost.cpp src/network/nccl_cost.cpp src/network/pattern.cpp src/network/traffic.cpp
    src/network/played_patterns.cpp src/network/virtual_time.cpp
  src/scheduler/faults.cpp src/scheduler/flows.cpp src/scheduler/hang_detection.cpp
    src/scheduler/kernel_ends.cpp src/scheduler/signal_waits.cpp src/scheduler/simulated_rank.cpp
    src/scheduler/watchdog.cpp src/scheduler/world.cpp
  src/symmetric/owner_write_check.cpp src/symmetric/peer_race_check.cpp
    src/symmetric/pending_puts.cpp src/symmetric/shared_window.cpp)
target_link_libraries(rankwise_sim PUBLIC rankwise::core)
