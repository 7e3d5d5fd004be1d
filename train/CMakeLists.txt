rankwise_library(train
  src/accumulator.cpp src/buckets.cpp src/data_parallel.cpp src/optimizers.cpp src/sampler.cpp
  src/trainable.cpp)
target_link_libraries(rankwise_train PUBLIC rankwise::core)
if(rankwise_has_cuda)
  rankwise_kernels(rankwise_train src/kernels.cu)
endif()
# Lets the square root vectorise, and changes no value.
set_source_files_properties(src/optimizers.cpp PROPERTIES COMPILE_OPTIONS -fno-math-errno)
