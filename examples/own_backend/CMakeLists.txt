# A project of its own, as a user's would be:
#
#   cmake -S examples/own_backend -B build/own -DCMAKE_PREFIX_PATH=~/.local && cmake --build build/own
cmake_minimum_required(VERSION 3.22)
project(own_backend LANGUAGES CXX)

find_package(rankwise REQUIRED)
add_executable(own_backend mailbox.cpp main.cpp)
target_link_libraries(own_backend PRIVATE rankwise::rankwise)
