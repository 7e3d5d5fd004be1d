add_subdirectory(tcp)
add_subdirectory(nccl)

rankwise_library(run
  src/close_at_exit.cpp src/connect.cpp src/elastic_loop.cpp src/exit_watch.cpp src/explore.cpp
    src/rank_main.cpp src/run.cpp src/run_elastic.cpp src/simulated_job.cpp src/threads.cpp)
target_link_libraries(rankwise_run
  PUBLIC rankwise::core PRIVATE rankwise::nccl rankwise::sim rankwise::tcp)
