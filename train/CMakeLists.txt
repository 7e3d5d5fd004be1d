rankwise_library(train
  src/checkpoint/checkpoints.cpp src/checkpoint/export.cpp
  src/checkpoint/folder/checkpoint_folder.cpp src/checkpoint/folder/elastic_run.cpp
    src/checkpoint/folder/folder_lock.cpp src/checkpoint/folder/run_folder.cpp
  src/checkpoint/format/files.cpp src/checkpoint/format/manifest.cpp
    src/checkpoint/format/manifest_message.cpp src/checkpoint/format/reader.cpp
    src/checkpoint/format/safetensors.cpp src/checkpoint/format/writer.cpp
  src/checkpoint/load/load_plan.cpp src/checkpoint/load/model_files.cpp
    src/checkpoint/load/state_loader.cpp
  src/checkpoint/save/pending_save.cpp src/checkpoint/save/saver.cpp
  src/context_parallel/halo.cpp src/context_parallel/ring.cpp
  src/data_parallel/buckets.cpp src/data_parallel/data_parallel.cpp
    src/data_parallel/model_gradients.cpp src/data_parallel/sampler.cpp
  src/drift/comparison.cpp src/drift/diagnosis.cpp src/drift/monitor.cpp src/drift/watches.cpp
    src/drift/weight_check.cpp
  src/elastic/elastic_state.cpp src/elastic/piece_exchange.cpp src/elastic/restore_plan.cpp
    src/elastic/state_keeper.cpp
  src/expert_parallel/expert_parallel.cpp src/expert_parallel/routing_plan.cpp
    src/expert_parallel/row_jobs.cpp
  src/model_calls/idle_check.cpp src/model_calls/token_exchanges.cpp
  src/optimizers/gradient_guard.cpp src/optimizers/optimizers.cpp src/optimizers/powers.cpp
    src/optimizers/replica_check.cpp src/optimizers/scaling.cpp src/optimizers/stepper.cpp
  src/parameters/gradient_status.cpp src/parameters/ownership.cpp src/parameters/parts.cpp
    src/parameters/piece_tree.cpp src/parameters/state.cpp src/parameters/trainable.cpp
  src/pipeline/pipeline.cpp src/pipeline/schedule.cpp src/pipeline/stage_order.cpp
    src/pipeline/stage_runner.cpp
  src/sharded/access_order.cpp src/sharded/flat_parameter.cpp src/sharded/sharded_data_parallel.cpp
    src/sharded/sharded_unit.cpp src/sharded/sharding_setup.cpp
  src/step/accumulator.cpp src/step/added_experts.cpp src/step/chunk_map.cpp
    src/step/gradient_compression.cpp src/step/gradient_sync.cpp src/step/micro_batch_assignment.cpp
    src/step/model_calls.cpp src/step/nested_steps.cpp src/step/replicas.cpp
    src/step/step_counts.cpp src/step/tied_weights.cpp
  src/tensor_parallel/strided_copy.cpp src/tensor_parallel/tensor_parallel.cpp
  src/util/buffer_pool.cpp src/util/collective_errors.cpp src/util/collective_memory.cpp
    src/util/nonzero.cpp src/util/queued_launches.cpp)
target_link_libraries(rankwise_train PUBLIC rankwise::core PRIVATE OpenSSL::Crypto)
if(rankwise_has_cuda)
  rankwise_kernels(rankwise_train src/kernels.cu --expt-relaxed-constexpr)
endif()
# Lets the square root vectorise, and changes no value.
target_compile_options(rankwise_train PRIVATE -fno-math-errno)
