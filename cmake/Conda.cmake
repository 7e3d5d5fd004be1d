# A conda environment's compiler gets that environment's libraries, which CMake would look for after
# the system's. One library of the system is enough to put its folder first in a program's run path,
# and the program then loads the system's libstdc++, which is too old for it.
get_filename_component(_rankwise_compiler_prefix "${CMAKE_CXX_COMPILER}/../.." ABSOLUTE)
if(IS_DIRECTORY "${_rankwise_compiler_prefix}/conda-meta")
  list(APPEND CMAKE_PREFIX_PATH "${_rankwise_compiler_prefix}")
endif()
unset(_rankwise_compiler_prefix)
