find_package(doctest 2.4 REQUIRED)
find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
find_package(ZLIB REQUIRED)

# Tests take long to compile and are quick to run, so they are not optimised, and they share their
# precompiled headers.
rankwise_precompiled_headers(test_headers)
target_compile_options(test_headers PRIVATE -O0)
function(rankwise_unoptimised target)
  target_compile_options(${target} PRIVATE -O0)
  target_precompile_headers(${target} REUSE_FROM test_headers)
endfunction()

add_library(gpu_double STATIC
  double/capture.cpp double/cuda_double.cpp double/kernels.cpp double/machine.cpp
    double/memory_block.cpp
    double/nccl_arithmetic.cpp double/nccl_connections.cpp double/nccl_double.cpp
    double/nccl_kernel.cpp)
rankwise_compile_options(gpu_double)
set_target_properties(gpu_double PROPERTIES POSITION_INDEPENDENT_CODE ON)  # For a Python module.
target_include_directories(gpu_double PUBLIC double PRIVATE ${PROJECT_SOURCE_DIR}
  ${PROJECT_SOURCE_DIR}/tensor/src ${PROJECT_SOURCE_DIR}/train/src)
target_link_libraries(gpu_double PUBLIC rankwise::rankwise rankwise::nccl fmt::fmt)
target_compile_options(gpu_double PRIVATE -O1)

# The tests spend much of their time making samples and folding them, so that code is optimised.
add_library(test_reference STATIC support/reference.cpp)
rankwise_compile_options(test_reference)
target_link_libraries(test_reference PUBLIC rankwise::rankwise)
target_compile_options(test_reference PRIVATE -O2)

add_library(test_support OBJECT support/main.cpp support/source_tree.cpp support/worlds.cpp
  ${PROJECT_SOURCE_DIR}/examples/own_backend/mailbox.cpp)
rankwise_compile_options(test_support)
set_source_files_properties(support/source_tree.cpp PROPERTIES
  COMPILE_OPTIONS -DRANKWISE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_include_directories(test_support
  PUBLIC support PRIVATE ${PROJECT_SOURCE_DIR}/examples/own_backend)
target_link_libraries(test_support PUBLIC gpu_double test_reference rankwise::sim doctest::doctest)
rankwise_unoptimised(test_support)
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 22)
  target_compile_options(test_support PUBLIC -Wno-c2y-extensions)  # doctest uses __COUNTER__.
endif()

set(launcher_variables OMPI_COMM_WORLD_RANK PMI_RANK RANK RANKWISE_CONFIG RANKWISE_JOB_ID
  RANKWISE_JOIN RANKWISE_LOG RANKWISE_SECRET RANKWISE_WORLD_SIZE SLURM_PROCID TORCHELASTIC_RUN_ID
  TORCHELASTIC_USE_AGENT_STORE)
list(TRANSFORM launcher_variables APPEND "=unset:")
# A job makes the user's secret in the home folder, so the tests get a home folder of their own.
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/home)
set(own_home HOME=set:${CMAKE_CURRENT_BINARY_DIR}/home PYTHONUSERBASE=set:$ENV{HOME}/.local)

# Tests labelled "heavy" are left out of unoptimised and sanitized runs.
function(rankwise_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "HEAVY" "" "")
  add_test(NAME ${name} COMMAND ${test_UNPARSED_ARGUMENTS})
  set_tests_properties(${name} PROPERTIES
    TIMEOUT 300
    SKIP_RETURN_CODE 77
    FAIL_REGULAR_EXPRESSION "test cases: +0 \\|"
    ENVIRONMENT_MODIFICATION "${launcher_variables};${own_home}")
  if(test_HEAVY)
    set_tests_properties(${name} PROPERTIES LABELS heavy)
  endif()
endfunction()

function(rankwise_test_program target)
  rankwise_executable(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE test_support)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  rankwise_unoptimised(${target})
endfunction()

# One suite for every backend.
rankwise_test_program(conformance_tests
  conformance/async_test.cpp conformance/cuda_optimizers_test.cpp conformance/cuda_tensor_test.cpp
    conformance/cuda_test.cpp conformance/diagnosis_test.cpp conformance/dropped_groups_test.cpp
    conformance/events_test.cpp conformance/failures_test.cpp conformance/graph_test.cpp
    conformance/groups_test.cpp conformance/large_test.cpp conformance/launch_order_test.cpp
    conformance/launch_test.cpp conformance/mesh_test.cpp conformance/movement_test.cpp
    conformance/neighbours_test.cpp conformance/numbers_test.cpp conformance/object_test.cpp
    conformance/order_test.cpp conformance/random_test.cpp conformance/reductions_test.cpp
    conformance/scalars_test.cpp conformance/symmetric_test.cpp conformance/this_rank_test.cpp
    conformance/threads_test.cpp conformance/transfer_names_test.cpp
    conformance/uneven_rooted_test.cpp conformance/usage_test.cpp conformance/wait_timeout_test.cpp)
target_link_libraries(conformance_tests PRIVATE dlpack::dlpack)
foreach(backend sim sim-transfers tcp mailbox)
  rankwise_test(conformance.${backend}
    conformance_tests --backend=${backend} --test-suite-exclude=large,kernels)
endforeach()
# The sweeps over values and the large tests pass only host tensors, so they would add nothing here.
rankwise_test(conformance.sim-virtual conformance_tests --backend=sim-virtual
  --test-suite-exclude=large --source-file-exclude=*movement_test.cpp,*reductions_test.cpp)
# On "tcp", all pairs share memory. On these, none does or only some. A sanitizer runs just the tests
# of order and failure, in which the kind of connection matters most.
set(ordering *async_test.cpp,*failures_test.cpp,*order_test.cpp)
foreach(backend tcp-sockets tcp-hosts)
  set(suite conformance_tests --backend=${backend} --test-suite-exclude=large,kernels)
  rankwise_test(conformance.${backend} HEAVY ${suite} --source-file-exclude=${ordering})
  rankwise_test(conformance.${backend}.ordering ${suite} --source-file=${ordering})
endforeach()
# The double is slow under a sanitizer, where the sweeps over values would add no new paths.
set(sweeps *movement_test.cpp,*reductions_test.cpp)
foreach(backend nccl nccl-copies nccl-processes)
  set(suite conformance_tests --backend=${backend} --test-suite-exclude=large,kernels)
  rankwise_test(conformance.${backend} ${suite} --source-file-exclude=${sweeps})
  rankwise_test(conformance.${backend}.sweeps HEAVY ${suite} --source-file=${sweeps})
endforeach()
set_tests_properties(conformance.nccl-copies conformance.nccl-copies.sweeps
  conformance.nccl-processes conformance.nccl-processes.sweeps PROPERTIES
  ENVIRONMENT DOUBLE_ONE_QUEUE=1)
rankwise_test(conformance.kernels conformance_tests --test-suite=kernels)
rankwise_test(conformance.optimizers.sim-virtual
  conformance_tests --backend=sim-virtual --source-file=*cuda_optimizers_test.cpp)
cmake_host_system_information(RESULT memory_mib QUERY TOTAL_PHYSICAL_MEMORY)
if(memory_mib GREATER 7000)  # These need a little over 4 GiB.
  foreach(backend sim tcp)
    rankwise_test(large.${backend} HEAVY conformance_tests --backend=${backend} --test-suite=large)
    set_tests_properties(large.${backend} PROPERTIES RESOURCE_LOCK memory)
  endforeach()
endif()

# A long run of random GPU programs spends much of its time in this code, so it is optimised.
add_library(test_gpu_programs STATIC
  unit/sim/gpu/random_generator.cpp unit/sim/gpu/random_program.cpp unit/sim/gpu/random_run.cpp
    unit/sim/gpu/random_work.cpp unit/sim/gpu/reference_order.cpp unit/sim/gpu/reference_run.cpp)
rankwise_compile_options(test_gpu_programs)
target_link_libraries(test_gpu_programs PUBLIC rankwise::rankwise fmt::fmt)
target_compile_options(test_gpu_programs PRIVATE -O1)

rankwise_test_program(unit_tests
  unit/fuzz_files_test.cpp
  unit/backends/exit_test.cpp unit/backends/explore_test.cpp unit/backends/property_test.cpp
  unit/backends/nccl/early_launch_test.cpp unit/backends/nccl/gpu_failure_test.cpp
    unit/backends/nccl/stream_test.cpp
  unit/backends/tcp/fuzz_wire_test.cpp
  unit/backends/tcp/bootstrap/addresses_test.cpp unit/backends/tcp/bootstrap/rendezvous_test.cpp
  unit/backends/tcp/control/survey_test.cpp
  unit/backends/tcp/data/link_test.cpp unit/backends/tcp/data/transport_test.cpp
  unit/backends/tcp/dial/first_use_test.cpp unit/backends/tcp/dial/process_dialer_test.cpp
  unit/backends/tcp/handshake/crypto_test.cpp unit/backends/tcp/handshake/secret_file_test.cpp
  unit/backends/tcp/membership/elastic_tcp_test.cpp
  unit/backends/tcp/socket/failure_test.cpp unit/backends/tcp/socket/shared_segment_test.cpp
  unit/cli/calibrate/network/calibrate_network_test.cpp
  unit/cli/calibrate/gpu/calibrate_gpu_test.cpp
  unit/cli/plan/model_test.cpp unit/cli/plan/step_test.cpp
  unit/cli/report/analysis_test.cpp
  unit/cli/run/elastic_job_test.cpp
  unit/core/backend/compare_configs_test.cpp
  unit/core/collectives/hosts_test.cpp
  unit/core/config/cluster_test.cpp unit/core/config/config_files_test.cpp
    unit/core/config/config_test.cpp unit/core/config/launcher_test.cpp
    unit/core/config/schema_test.cpp
  unit/core/diagnosis/diagnosis_test.cpp unit/core/diagnosis/flight_recorder_test.cpp
  unit/core/helpers/growth_test.cpp unit/core/helpers/in_flight_test.cpp
    unit/core/helpers/virtual_gpu_helpers_test.cpp
  unit/core/membership/membership_test.cpp
  unit/core/symmetric/symmetric_test.cpp unit/core/symmetric/virtual_symmetric_test.cpp
  unit/core/trace/gpu_trace_test.cpp
  unit/core/trace/trace_file_test.cpp unit/core/trace/trace_test.cpp
  unit/double/nccl_double_test.cpp
  unit/sim/checks/race_local_test.cpp unit/sim/checks/race_test.cpp
  unit/sim/elastic/elastic_explore_test.cpp unit/sim/elastic/elastic_faults_test.cpp
    unit/sim/elastic/elastic_gpu_test.cpp unit/sim/elastic/random_schedules_test.cpp
  unit/sim/gpu/gpu_deadlock_test.cpp unit/sim/gpu/gpu_memory_test.cpp unit/sim/gpu/gpu_time_test.cpp
    unit/sim/gpu/kernel_body_test.cpp unit/sim/gpu/stream_race_test.cpp
    unit/sim/gpu/virtual_graph_test.cpp
  unit/sim/gpu/random_programs_test.cpp
  unit/sim/kernels/kernel_cost_test.cpp unit/sim/kernels/operator_cost_test.cpp
  unit/sim/symmetric/owner_write_test.cpp unit/sim/symmetric/peer_race_test.cpp
  unit/sim/network/nccl_cost_test.cpp unit/sim/network/traffic_test.cpp
    unit/sim/network/uneven_rooted_time_test.cpp
  unit/sim/scheduler/fault_test.cpp unit/sim/scheduler/play_test.cpp
    unit/sim/scheduler/sim_test.cpp
  unit/tensor/dlpack_test.cpp unit/tensor/float8_test.cpp unit/tensor/for_each_test.cpp
    unit/tensor/gpu_copy_test.cpp unit/tensor/graph_test.cpp
    unit/tensor/hash_test.cpp unit/tensor/stream_pool_test.cpp unit/tensor/tensor_test.cpp
  unit/tensor/kernels/convert_test.cpp unit/tensor/kernels/fold_test.cpp
  ${PROJECT_SOURCE_DIR}/examples/support/dataset.cpp)
target_include_directories(unit_tests PRIVATE unit
  ${PROJECT_SOURCE_DIR}/backends/nccl/src ${PROJECT_SOURCE_DIR}/backends/tcp/src
  ${PROJECT_SOURCE_DIR}/examples/support)
target_link_libraries(unit_tests PRIVATE rankwise_tools rankwise::tcp Boost::headers dlpack::dlpack
  nlohmann_json::nlohmann_json OpenSSL::Crypto rapidcheck test_gpu_programs ZLIB::ZLIB)
set(suites config elastic fuzz gpu property random_programs sim tcp timing)
foreach(suite IN LISTS suites)
  rankwise_test(unit.${suite} unit_tests --test-suite=${suite})
endforeach()
list(JOIN suites "," suites)
rankwise_test(unit.tensor unit_tests --test-suite-exclude=${suites})  # And any that is in no suite.

rankwise_test_program(training_tests
  unit/train/gpu_prediction_test.cpp unit/train/gpu_races_test.cpp unit/train/layered_model.cpp
    unit/train/layouts_test.cpp unit/train/matrices.cpp unit/train/network.cpp
    unit/train/queued_model.cpp unit/train/queued_steps_test.cpp
    unit/train/tensors_in_flight_test.cpp
  unit/train/checkpoint/background_save_test.cpp unit/train/checkpoint/checkpoint_damage_test.cpp
    unit/train/checkpoint/checkpoint_disk_test.cpp unit/train/checkpoint/checkpoint_load_test.cpp
    unit/train/checkpoint/checkpoint_runs_test.cpp unit/train/checkpoint/checkpoint_test.cpp
    unit/train/checkpoint/disk.cpp unit/train/checkpoint/preemption_test.cpp
    unit/train/checkpoint/safetensors_test.cpp
  unit/train/context_parallel/context_parallel_test.cpp
  unit/train/data_parallel/data_parallel_test.cpp unit/train/data_parallel/sampler_test.cpp
    unit/train/data_parallel/step_options_test.cpp
  unit/train/drift/correct_programs_test.cpp unit/train/drift/drift_test.cpp
  unit/train/elastic/elastic_model.cpp unit/train/elastic/generations_test.cpp
    unit/train/elastic/lost_ranks_test.cpp
  unit/train/expert_parallel/expert_parallel_test.cpp unit/train/expert_parallel/mixture_test.cpp
  unit/train/optimizers/guard_test.cpp unit/train/optimizers/master_weights_test.cpp
    unit/train/optimizers/optimizers_test.cpp unit/train/optimizers/queued_update_test.cpp
    unit/train/optimizers/scaling_test.cpp
  unit/train/parameters/parts_test.cpp
  unit/train/pipeline/interleaved_test.cpp unit/train/pipeline/pipeline_gradients_test.cpp
    unit/train/pipeline/pipeline_test.cpp unit/train/pipeline/transfer_order_test.cpp
  unit/train/sharded/sharding_test.cpp
  unit/train/step/add_experts_test.cpp unit/train/step/model_calls_test.cpp
    unit/train/step/nested_steps_test.cpp unit/train/step/queued_counts_test.cpp
  unit/train/tensor_parallel/tensor_parallel_test.cpp)
target_include_directories(training_tests PRIVATE unit ${PROJECT_SOURCE_DIR}/train/src)
set(watched_disk LINKER:--wrap=write,--wrap=fsync,--wrap=rename)  # See unit/train/checkpoint/disk.hpp.
target_link_options(training_tests PRIVATE ${watched_disk})
foreach(backend sim sim-virtual tcp nccl)
  rankwise_test(training.${backend} training_tests --backend=${backend} --test-suite=backends)
endforeach()
rankwise_test(training.nccl-processes HEAVY
  training_tests --backend=nccl-processes --test-suite=backends --test-case=*queued*)
set_tests_properties(training.nccl-processes PROPERTIES ENVIRONMENT DOUBLE_ONE_QUEUE=1)
rankwise_test(training.checkpoints training_tests --test-suite=checkpoints)
rankwise_test(training.elastic training_tests --test-suite=elastic)
rankwise_test(training.other training_tests --test-suite-exclude=backends,checkpoints,elastic)
# These train correctly, or capture the warning that they expect.
set_property(TEST training.sim training.sim-virtual training.checkpoints training.elastic
  training.other APPEND PROPERTY FAIL_REGULAR_EXPRESSION "rankwise: warning")

set(programs ${CMAKE_CURRENT_SOURCE_DIR}/programs)
set(cli $<TARGET_FILE:rankwise_cli>)
rankwise_executable(gpu_program programs/gpu/gpu_program.cpp)
rankwise_unoptimised(gpu_program)
rankwise_executable(rank_program programs/rank_program.cpp)
rankwise_unoptimised(rank_program)
target_link_libraries(rank_program PRIVATE rankwise::nccl)
# It is preloaded into programs such as sh too, which have no sanitizer's runtime.
add_library(system_faults MODULE programs/system_faults.cpp)
rankwise_compile_options(system_faults)
target_compile_options(system_faults PRIVATE -fno-sanitize=all)
target_link_options(system_faults PRIVATE -fno-sanitize=all)
target_link_libraries(system_faults PRIVATE ${CMAKE_DL_LIBS})
set(faults $<TARGET_FILE:system_faults>)
rankwise_test(cli
  ${programs}/cli_test.sh ${cli} $<TARGET_FILE:rank_program> ${PROJECT_SOURCE_DIR}/configs ${faults})
rankwise_test(exit ${programs}/exit_test.sh ${cli} $<TARGET_FILE:rank_program>)
rankwise_test(perfetto HEAVY ${programs}/formats/perfetto_test.sh
  ${cli} $<TARGET_FILE:rank_program> ${PROJECT_SOURCE_DIR}/build/perfetto)
rankwise_test(plan ${programs}/plan_test.sh ${cli})
rankwise_test(json python3 ${programs}/formats/json_check.py ${cli} $<TARGET_FILE:rank_program>)
rankwise_test(stored ${programs}/stored_test.sh ${cli} ${CMAKE_CURRENT_SOURCE_DIR}/stored)
rankwise_test(start_up ${programs}/tcp/start_up_test.sh $<TARGET_FILE:rank_program>)
rankwise_test(start_up.hosts HEAVY ${programs}/tcp/start_up_hosts_test.sh $<TARGET_FILE:rank_program>)
rankwise_test(shared_memory
  ${programs}/tcp/shared_memory_test.sh ${cli} $<TARGET_FILE:rank_program> ${faults})
rankwise_test(shared_memory.hosts HEAVY
  ${programs}/tcp/shared_memory_hosts_test.sh $<TARGET_FILE:rank_program>
  $<TARGET_FILE:conformance_tests>)
rankwise_test(frozen HEAVY ${programs}/tcp/frozen_test.sh
  ${cli} $<TARGET_FILE:rank_program> $<TARGET_FILE:rank_program_on_double>)
rankwise_test(hosts HEAVY ${programs}/tcp/hosts_test.sh $<TARGET_FILE:rank_program>)
rankwise_test(many_ranks HEAVY ${programs}/tcp/many_ranks_test.sh ${cli} $<TARGET_FILE:rank_program>)
set_tests_properties(frozen hosts many_ranks PROPERTIES RUN_SERIAL ON)  # Crowded, all seem frozen.
if(NOT CMAKE_BUILD_TYPE STREQUAL "Debug")  # A sanitizer has an operator new of its own.
  rankwise_program(allocations_test programs/allocations_test.cpp)
  rankwise_test(allocations allocations_test)
endif()
rankwise_executable(googletest_test programs/googletest_test.cpp)
target_link_libraries(googletest_test PRIVATE GTest::gtest_main)
rankwise_unoptimised(googletest_test)
rankwise_test(googletest googletest_test)
# The next test compiles this program against the installation. The target is for clang-tidy.
rankwise_executable(tsan_program EXCLUDE_FROM_ALL programs/tsan_program.cpp)
rankwise_test(install HEAVY ${programs}/install_test.sh
  ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} ${CMAKE_CXX_COMPILER})
rankwise_test(install.nvcc HEAVY ${programs}/gpu/nvcc_test.sh
  ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} ${CMAKE_CXX_COMPILER} ${CUDAToolkit_NVCC_EXECUTABLE})

add_library(dlpack_peer MODULE programs/formats/dlpack_peer.cpp)
rankwise_compile_options(dlpack_peer)
target_link_libraries(dlpack_peer PRIVATE rankwise::tensor)
rankwise_test(dlpack HEAVY
  ${programs}/formats/dlpack_test.sh ${PROJECT_SOURCE_DIR} $<TARGET_FILE:dlpack_peer>)

if(rankwise_has_cuda)  # It needs a GPU, so only scripts/gpu-check runs it.
  rankwise_executable(user_kernel)
  rankwise_kernels(user_kernel programs/user_kernel.cu
    "-I$<JOIN:$<TARGET_PROPERTY:dlpack::dlpack,INTERFACE_INCLUDE_DIRECTORIES>,$<SEMICOLON>-I>")
endif()

# PROGRAM_on_double is PROGRAM, linked so that the double is its only GPU.
add_library(double_at_start OBJECT double/at_start.cpp)
rankwise_compile_options(double_at_start)
target_link_libraries(double_at_start PUBLIC gpu_double)
function(rankwise_on_double program)
  rankwise_executable(${program}_on_double $<TARGET_OBJECTS:${program}>)
  target_link_libraries(${program}_on_double PRIVATE double_at_start ${ARGN})
  add_dependencies(${program}_on_double ${program})
endfunction()

set(bin ${PROJECT_BINARY_DIR}/bin)
rankwise_test(timing ${programs}/timing_test.sh ${PROJECT_SOURCE_DIR} ${bin} ${faults})
rankwise_on_double(rank_program)
rankwise_executable(elastic_program programs/elastic/elastic_program.cpp)
rankwise_unoptimised(elastic_program)
rankwise_test(preemption ${programs}/elastic/preemption_test.sh ${bin})
rankwise_on_double(elastic_program)
rankwise_test(elastic ${programs}/elastic/elastic_test.sh ${bin} quick)
rankwise_test(elastic.timeouts HEAVY ${programs}/elastic/elastic_test.sh ${bin} timeouts)
rankwise_test(elastic.partition HEAVY ${programs}/elastic/partition_test.sh ${bin})
set_tests_properties(elastic.timeouts elastic.partition PROPERTIES RUN_SERIAL ON)
rankwise_test(nccl.processes ${programs}/nccl_test.sh ${bin})
if(rankwise_has_nccl)
  add_library(old_nccl MODULE programs/gpu/old_nccl.cpp)
  set(old_nccl $<TARGET_FILE:old_nccl>)
endif()
rankwise_test(nccl.no_gpu ${programs}/no_gpu_test.sh $<TARGET_FILE:rank_program> ${old_nccl})

if(RANKWISE_BUILD_EXAMPLES AND TARGET bench_nccl)  # These are for scripts/gpu-rehearsal.
  rankwise_on_double(bench_gpu_kernels)
  rankwise_on_double(bench_nccl)
  rankwise_on_double(gpu_program)
  rankwise_on_double(conformance_tests test_support)
  rankwise_on_double(training_tests test_support)
  target_link_options(training_tests_on_double PRIVATE ${watched_disk})
  rankwise_on_double(train_fashion example_support)
endif()
if(RANKWISE_BUILD_EXAMPLES)
  rankwise_test(gallery ${programs}/gallery_test.sh ${PROJECT_SOURCE_DIR} $<TARGET_FILE:find_bugs>)
  rankwise_test(example.small ${programs}/small_examples_test.sh ${bin})
  rankwise_test(example.double_buffer
    ${programs}/gpu/double_buffer_test.sh ${PROJECT_SOURCE_DIR} ${bin})
  rankwise_test(example.short ${programs}/example_test.sh ${cli} $<TARGET_FILE:train_fashion>)
  rankwise_test(example.full HEAVY
    ${programs}/example_test.sh ${cli} $<TARGET_FILE:train_fashion> full)
  rankwise_test(example.resume HEAVY ${programs}/resume_test.sh ${cli} $<TARGET_FILE:train_fashion>)
  foreach(part dense experts elastic errors)
    rankwise_test(example.gpt.${part} ${programs}/gpt_test.sh ${cli} $<TARGET_FILE:train_gpt> ${part})
  endforeach()
  foreach(part pages plan)
    rankwise_test(example.gpt.${part} HEAVY
      ${programs}/gpt_test.sh ${cli} $<TARGET_FILE:train_gpt> ${part})
  endforeach()
  rankwise_test(example.elastic HEAVY ${programs}/elastic/examples_test.sh ${bin})
  rankwise_test(example.mesh HEAVY ${programs}/mesh_test.sh ${cli} $<TARGET_FILE:train_mesh>)
  rankwise_test(export
    ${programs}/export_test.sh ${PROJECT_SOURCE_DIR} ${cli} $<TARGET_FILE:train_fashion>)
endif()
