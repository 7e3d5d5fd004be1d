rankwise_library(train
  src/accumulator.cpp src/buckets.cpp src/claims.cpp src/data_parallel.cpp src/deal.cpp src/flat.cpp
  src/gradient_guard.cpp src/gradient_sync.cpp src/halo.cpp src/optimizers.cpp src/parts.cpp
  src/pipeline.cpp src/pool.cpp src/replicas.cpp src/ring.cpp src/sampler.cpp src/schedule.cpp
  src/sharded_data_parallel.cpp src/sharded_unit.cpp src/state.cpp src/strided_copy.cpp
  src/tensor_parallel.cpp src/together.cpp src/trainable.cpp
  src/checkpoint/checkpoints.cpp src/checkpoint/export.cpp src/checkpoint/files.cpp
  src/checkpoint/manifest.cpp src/checkpoint/reader.cpp src/checkpoint/safetensors.cpp
  src/checkpoint/shelf.cpp src/checkpoint/writer.cpp)
target_link_libraries(rankwise_train PUBLIC rankwise::core PRIVATE OpenSSL::Crypto)
if(rankwise_has_cuda)
  rankwise_kernels(rankwise_train src/kernels.cu)
endif()
# Lets the square root vectorise, and changes no value.
target_compile_options(rankwise_train PRIVATE -fno-math-errno)
