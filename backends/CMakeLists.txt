add_subdirectory(tcp)

rankwise_library(run src/explore.cpp src/run.cpp src/threads.cpp)
target_link_libraries(rankwise_run PUBLIC rankwise::core PRIVATE rankwise::sim rankwise::tcp)
