# With RANKWISE_CCACHE, C++ is compiled through ccache. Paths count from the source tree, so build
# folders at the same depth share their objects, even between clones. The wheel that pip builds thus
# takes the library from build/release.
option(RANKWISE_CCACHE "Compile through ccache, if it is installed" OFF)
find_program(RANKWISE_CCACHE_PROGRAM ccache)
if(RANKWISE_CCACHE AND RANKWISE_CCACHE_PROGRAM)
  # Without this sloppiness, ccache refuses sources that use precompiled headers. The depend
  # mode looks objects up by the bytes of their sources, and never by the preprocessor's output. GCC
  # knows a "#pragma once" header within a precompiled one by its checksum, so after an edit to a
  # comment, a precompiled header that was found by that output would let the header in twice. The
  # namespace keeps out what other builds have stored by that output.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_DEPEND=1
    CCACHE_NAMESPACE=rankwise CCACHE_SLOPPINESS=pch_defines,time_macros ${RANKWISE_CCACHE_PROGRAM})
  add_compile_options(-fdebug-prefix-map=${PROJECT_SOURCE_DIR}=.)  # Run a debugger from the root.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")  # A checkout changes the times of equal headers.
    add_compile_options("SHELL:-Xclang -fno-pch-timestamp")
  endif()
endif()
