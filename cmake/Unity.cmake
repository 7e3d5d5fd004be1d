# Most of a source's compile time goes to the libraries' headers, so several sources are compiled
# as one unit. A unit for each folder is quickest after a change, and one for each target is
# quickest from scratch. -DCMAKE_UNITY_BUILD=OFF compiles each source by itself.
#
# The units of CMake's own UNITY_BUILD name their sources by absolute paths, so ccache could not
# share their objects between clones. These name them from the root of the source tree.
set(RANKWISE_UNITY target CACHE STRING "What is compiled as one unit: a target, or a folder")

function(rankwise_unity_build target)
  if(NOT DEFINED CMAKE_UNITY_BUILD)  # The folder's CMakeLists.txt may yet add sources and options.
    cmake_language(EVAL CODE "cmake_language(DEFER CALL rankwise_replace_sources ${target})")
  endif()
endfunction()

# Replaces a target's sources by units that include them. A source with options of its own stays.
function(rankwise_replace_sources target)
  get_property(sources TARGET ${target} PROPERTY SOURCES)
  set(units)
  foreach(source IN LISTS sources)
    get_source_file_property(options ${source} COMPILE_OPTIONS)
    get_source_file_property(language ${source} LANGUAGE)
    cmake_path(IS_PREFIX CMAKE_CURRENT_BINARY_DIR ${source} generated)
    if(options OR generated OR language STREQUAL "CUDA" OR NOT source MATCHES "\\.cpp$")
      continue()
    endif()
    set(unit all)
    if(RANKWISE_UNITY STREQUAL "folder")
      cmake_path(GET source PARENT_PATH folder)
      string(REPLACE ${PROJECT_SOURCE_DIR} "" folder "in_${folder}")
      string(MAKE_C_IDENTIFIER ${folder} unit)
    endif()
    list(APPEND units ${unit})
    list(REMOVE_ITEM sources ${source})
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(APPEND text_of_${unit} "#include \"${source}\"\n")
  endforeach()

  list(REMOVE_DUPLICATES units)
  foreach(unit IN LISTS units)
    set(file ${CMAKE_CURRENT_BINARY_DIR}/units/${target}.${unit}.cpp)
    file(CONFIGURE OUTPUT ${file} CONTENT "${text_of_${unit}}")
    list(APPEND sources ${file})
  endforeach()
  set_property(TARGET ${target} PROPERTY SOURCES ${sources})
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-iquote${PROJECT_SOURCE_DIR}>)
  if(RANKWISE_UNITY STREQUAL "target" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # On a large unit, g++ spends up to a tenth of its time collecting garbage. Let it use 1 GB first.
    target_compile_options(${target} PRIVATE --param=ggc-min-heapsize=1000000)
  endif()
endfunction()
