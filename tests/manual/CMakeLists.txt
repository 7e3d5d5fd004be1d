# Compiles the C++ programs of one page of the manual against an installation, as cheaply as it can.
# PAGE is the folder that holds the page's files. The programs go to its folder "build".
cmake_minimum_required(VERSION 3.22)
project(manual LANGUAGES CXX)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(rankwise REQUIRED)
find_package(GTest REQUIRED)
link_libraries(rankwise::rankwise GTest::gtest_main)  # A program's own main() takes precedence.
add_link_options(-fuse-ld=gold)

file(CONFIGURE OUTPUT headers.cpp CONTENT "")
add_library(headers OBJECT ${PROJECT_BINARY_DIR}/headers.cpp)
target_precompile_headers(headers PRIVATE <rankwise/rankwise.hpp>)

cmake_path(GET PAGE FILENAME page)
file(GLOB sources ${PAGE}/*.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${page}.${name} ${source})
  target_precompile_headers(${page}.${name} REUSE_FROM headers)
  set_target_properties(${page}.${name} PROPERTIES
    OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${PAGE}/build)
endforeach()
