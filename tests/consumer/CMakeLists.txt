# A user's project. install_test.sh supplies its sources.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(rankwise REQUIRED)
add_executable(consumer headers.cpp main.cpp)
target_link_libraries(consumer PRIVATE rankwise::rankwise)
