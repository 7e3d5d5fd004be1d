# The functions that declare Rankwise's own targets. None of their settings reaches a user's targets.

function(rankwise_compile_options target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_compile_options(${target} PRIVATE
    -fno-fast-math -ffp-contract=off  # The same bits on every processor.
    -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion -Wnon-virtual-dtor
    -Wno-missing-field-initializers
    $<$<BOOL:${RANKWISE_WERROR}>:-Werror>)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION MATCHES "^12\\.")
    target_compile_options(${target} PRIVATE -Wno-restrict)  # Fires falsely inside std::string.
  endif()
  rankwise_unity_build(${target})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_compile_options(${target} PRIVATE -Wno-subobject-linkage)  # It takes them for headers.
  else()  # Clang reports what libstdc++ 12 uses within std::stable_sort.
    target_compile_options(${target} PRIVATE -Wno-deprecated-declarations)
  endif()
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF)
endfunction()

# One layer: the library rankwise::NAME, from this folder's include/ and the given sources.
# Headers under detail/ serve the layers above and are not installed.
function(rankwise_library name)
  set(target rankwise_${name})
  add_library(${target} STATIC ${ARGN})
  add_library(rankwise::${name} ALIAS ${target})
  rankwise_compile_options(${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)  # Lets PIC code inline.
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_include_directories(${target} PRIVATE src)
  target_link_libraries(${target} PRIVATE fmt::fmt Threads::Threads)
  install(TARGETS ${target} EXPORT rankwise-targets)
  install(DIRECTORY include/ TYPE INCLUDE PATTERN detail EXCLUDE)
endfunction()

# Lowers the optimisation of targets in one configuration. It is for code without hot loops, where
# a higher level only takes longer to compile.
function(rankwise_optimisation configuration level)
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE $<$<CONFIG:${configuration}>:${level}>)
  endforeach()
endfunction()

# A program that links all of Rankwise. It is built into bin/.
function(rankwise_executable target)
  add_executable(${target} ${ARGN})
  rankwise_compile_options(${target})
  target_link_libraries(${target} PRIVATE rankwise::rankwise fmt::fmt)
  rankwise_optimisation(Debug -O0 ${target})  # The sanitized presets have -O1.
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endfunction()

# CMAKE_POSITION_INDEPENDENT_CODE would give precompiled headers -fPIC and their programs -fPIE,
# which do not go together.
if(CMAKE_POSITION_INDEPENDENT_CODE)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()

# Precompiles the public headers and fmt once for many programs. A program uses them
# by target_precompile_headers(PROGRAM REUSE_FROM target), and must have this target's options.
function(rankwise_precompiled_headers target)
  file(CONFIGURE OUTPUT ${target}.cpp CONTENT "")
  add_library(${target} OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/${target}.cpp)
  rankwise_compile_options(${target})
  target_link_libraries(${target} PRIVATE rankwise::rankwise fmt::fmt)
  rankwise_optimisation(Debug -O0 ${target})
  target_precompile_headers(${target} PRIVATE <rankwise/rankwise.hpp> <fmt/format.h>)
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

# An example or a benchmark. They all share one set of precompiled headers.
function(rankwise_program target)
  if(NOT TARGET program_headers)
    rankwise_precompiled_headers(program_headers)
  endif()
  rankwise_executable(${target} ${ARGN})
  target_precompile_headers(${target} REUSE_FROM program_headers)
endfunction()
