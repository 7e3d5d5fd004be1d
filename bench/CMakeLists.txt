rankwise_executable(bench_fold fold.cpp)
rankwise_executable(bench_simulator simulator.cpp)
