find_package(Eigen3 REQUIRED NO_MODULE)
find_package(ZLIB REQUIRED)

rankwise_executable(train_fashion
  train_fashion/dataset.cpp train_fashion/main.cpp train_fashion/mlp.cpp train_fashion/report.cpp)
target_link_libraries(train_fashion PRIVATE CLI11::CLI11 Eigen3::Eigen OpenSSL::Crypto ZLIB::ZLIB)
# Unoptimised Eigen is over 50 times slower, so the example is optimised in a debug build too.
target_compile_options(train_fashion PRIVATE $<$<CONFIG:Debug>:-O2>)

rankwise_executable(one_shot_allreduce one_shot_allreduce.cpp)
rankwise_executable(overlap overlap.cpp)
rankwise_executable(state_vector state_vector.cpp)

rankwise_executable(find_bugs
  find_bugs/bad_days.cpp find_bugs/hangs.cpp find_bugs/main.cpp find_bugs/wrong_results.cpp)
