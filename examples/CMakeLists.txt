find_package(ZLIB REQUIRED)

add_library(example_support STATIC
  support/dataset.cpp support/dense.cpp support/flags.cpp support/report.cpp support/training.cpp)
rankwise_compile_options(example_support)
target_include_directories(example_support PUBLIC support)
target_link_libraries(example_support
  PUBLIC rankwise::rankwise PRIVATE CLI11::CLI11 Eigen3::Eigen fmt::fmt OpenSSL::Crypto ZLIB::ZLIB)
# Unoptimised Eigen is over 50 times slower, so it is optimised in every build.
set_source_files_properties(support/dense.cpp PROPERTIES
  COMPILE_OPTIONS $<$<NOT:$<CONFIG:Release>>:-O2>)
set_source_files_properties(support/flags.cpp PROPERTIES COMPILE_OPTIONS -O0)

rankwise_program(train_fashion train_fashion/main.cpp train_fashion/mlp.cpp)
rankwise_program(train_mesh train_mesh.cpp)
foreach(example train_fashion train_mesh)
  target_link_libraries(${example} PRIVATE example_support)
endforeach()

# The benchmark of its step uses the model too.
add_library(example_gpt STATIC
  train_gpt/kernels.cpp train_gpt/layout.cpp train_gpt/model.cpp train_gpt/modules.cpp
  train_gpt/sizes.cpp train_gpt/tokens.cpp train_gpt/weights.cpp)
rankwise_compile_options(example_gpt)
target_include_directories(example_gpt PUBLIC train_gpt)
target_link_libraries(example_gpt PUBLIC rankwise::rankwise PRIVATE Eigen3::Eigen fmt::fmt)
set_source_files_properties(train_gpt/kernels.cpp PROPERTIES COMPILE_OPTIONS -O2)
rankwise_optimisation(Release -O1 example_gpt)
rankwise_optimisation(Debug -O0 example_gpt)
rankwise_program(train_gpt
  train_gpt/files.cpp train_gpt/job.cpp train_gpt/main.cpp train_gpt/results.cpp
  train_gpt/worker.cpp)
rankwise_optimisation(Release -O1 train_gpt)
target_link_libraries(train_gpt PRIVATE example_gpt example_support)

rankwise_program(context_parallel context_parallel.cpp)
rankwise_program(experts experts.cpp)
rankwise_program(one_shot_allreduce one_shot_allreduce.cpp)
rankwise_program(overlap overlap.cpp)
rankwise_program(porting_after porting/after.cpp)
rankwise_program(porting_before porting/before.cpp)
rankwise_program(state_vector state_vector.cpp)

rankwise_program(find_bugs
  find_bugs/bad_days.cpp find_bugs/hangs.cpp find_bugs/main.cpp find_bugs/streams.cpp
  find_bugs/training.cpp find_bugs/wrong_results.cpp)

rankwise_program(double_buffer double_buffer/main.cpp)
if(rankwise_has_cuda)  # The same source as nvcc builds it, for scripts/gpu-check.
  rankwise_executable(double_buffer_cuda EXCLUDE_FROM_ALL)
  rankwise_kernels(double_buffer_cuda double_buffer/main.cpp -x cu --extended-lambda
    "-I$<JOIN:$<TARGET_PROPERTY:rankwise,INTERFACE_INCLUDE_DIRECTORIES>,$<SEMICOLON>-I>")
endif()

# It stands alone, and the tests build it against an installation. This is for the linter.
rankwise_program(own_backend EXCLUDE_FROM_ALL own_backend/mailbox.cpp own_backend/main.cpp)
