cmake_minimum_required(VERSION 3.22)
project(rankwise VERSION 0.2.0 LANGUAGES CXX
  DESCRIPTION "Simulation-first distributed training")

option(RANKWISE_BUILD_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(RANKWISE_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(RANKWISE_BUILD_PYTHON "Build the Python module, as pip does" OFF)
option(RANKWISE_WERROR "Treat warnings in Rankwise's own code as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(GNUInstallDirs)
include(cmake/Ccache.cmake)
include(cmake/Conda.cmake)
include(cmake/Cuda.cmake)
include(cmake/CudaStandard.cmake)
include(cmake/Targets.cmake)
include(cmake/Unity.cmake)

find_package(Boost 1.74 CONFIG REQUIRED)
find_package(CLI11 2 REQUIRED)
find_package(dlpack REQUIRED)  # No version: Debian's 0.6 calls itself 0.1.0.
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(fmt 8 REQUIRED)
find_package(Iconv REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(spdlog 1.9 REQUIRED)
find_package(Threads REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)  # Only its header is used.

add_subdirectory(tensor)
add_subdirectory(core)
add_subdirectory(sim)
add_subdirectory(backends)
add_subdirectory(train)
rankwise_optimisation(Release -O2 rankwise_core rankwise_nccl rankwise_run rankwise_tcp)
rankwise_optimisation(Debug -O0 rankwise_nccl rankwise_run rankwise_tcp rankwise_train)

add_library(rankwise INTERFACE)
add_library(rankwise::rankwise ALIAS rankwise)
target_link_libraries(rankwise INTERFACE rankwise::run rankwise::train)
install(TARGETS rankwise EXPORT rankwise-targets)

add_subdirectory(cli)
if(RANKWISE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(RANKWISE_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(RANKWISE_BUILD_TESTS)
  enable_testing()
  if(NOT CMAKE_BUILD_TYPE STREQUAL "Debug")  # Their figures would mean nothing.
    add_subdirectory(bench)
  endif()
  add_subdirectory(tests)
endif()

include(cmake/Package.cmake)
