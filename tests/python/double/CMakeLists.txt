# A build of rankwise._core that has the GPU double and its controls. It is never installed.
nanobind_add_module(python_on_double NB_SUPPRESS_WARNINGS NB_DOMAIN rankwise
  $<TARGET_OBJECTS:rankwise_python> controls.cpp)
rankwise_compile_options(python_on_double)
target_compile_options(python_on_double PRIVATE -O0)
add_dependencies(python_on_double rankwise_python)
target_link_libraries(python_on_double PRIVATE gpu_double)
set_target_properties(python_on_double PROPERTIES SUFFIX .so
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
