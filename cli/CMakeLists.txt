# The code of `calibrate`, `plan` and `report`, and the state of an elastic job, are a library of
# their own, so that tests can call them.
add_library(rankwise_tools STATIC
  calibrate/calibrate.cpp calibrate/least_squares.cpp
  calibrate/gpu/calibrate_gpu.cpp calibrate/gpu/gpu_fit.cpp calibrate/gpu/operator_table.cpp
    calibrate/gpu/profiler_trace.cpp calibrate/gpu/trace_events.cpp calibrate/gpu/traced_call.cpp
  calibrate/network/calibrate_network.cpp calibrate/network/fit.cpp
    calibrate/network/measurements.cpp calibrate/network/nccl_lines.cpp
    calibrate/network/nccl_log.cpp calibrate/network/number_format.cpp calibrate/network/sweeps.cpp
    calibrate/network/table.cpp
  plan/blocks.cpp plan/call_timer.cpp plan/layout.cpp plan/memory.cpp plan/model.cpp
    plan/passes.cpp plan/plan.cpp plan/search.cpp plan/step.cpp plan/streams.cpp
  plan/output/json.cpp plan/output/picture.cpp plan/output/tables.cpp plan/output/trace.cpp
  report/analysis.cpp report/exposure.cpp report/report.cpp report/summary.cpp
    report/summary_json.cpp report/summary_text.cpp report/timeline.cpp report/timeline_svg.cpp
  run/elastic_job.cpp
  util/files.cpp util/text.cpp util/words.cpp)
rankwise_compile_options(rankwise_tools)
target_include_directories(rankwise_tools PUBLIC .)
target_link_libraries(rankwise_tools
  PUBLIC rankwise::rankwise
  PRIVATE rankwise::sim Boost::headers Eigen3::Eigen fmt::fmt nlohmann_json::nlohmann_json)

rankwise_executable(rankwise_cli
  main.cpp
  bench/bench.cpp
  export/export.cpp
  run/job.cpp run/output_relay.cpp run/spawn.cpp run/supervisor.cpp
  simulate/simulate.cpp)
target_link_libraries(rankwise_cli PRIVATE rankwise_tools Boost::headers CLI11::CLI11)
target_compile_definitions(rankwise_cli PRIVATE RANKWISE_VERSION="${PROJECT_VERSION}")
target_compile_options(rankwise_cli PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
# Once installed, it still finds the libraries of a module or a conda environment.
set_target_properties(rankwise_cli PROPERTIES OUTPUT_NAME rankwise INSTALL_RPATH_USE_LINK_PATH ON)
rankwise_optimisation(Release -O1 rankwise_cli rankwise_tools)
rankwise_optimisation(Debug -O0 rankwise_tools)
install(TARGETS rankwise_cli)
