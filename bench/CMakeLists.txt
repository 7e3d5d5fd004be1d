rankwise_executable(bench_fold fold.cpp)
