# The module rankwise._core, and what a wheel holds besides the Python sources.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(rankwise_python NB_SUPPRESS_WARNINGS STABLE_ABI NB_DOMAIN rankwise
  src/calls.cpp src/config.cpp src/errors.cpp src/gpu_calls.cpp src/host_calls.cpp
  src/kernel_model.cpp src/messages.cpp src/module.cpp src/virtual_gpu.cpp)
rankwise_compile_options(rankwise_python)
target_link_libraries(rankwise_python PRIVATE rankwise::run rankwise::sim fmt::fmt)
set_target_properties(rankwise_python PROPERTIES OUTPUT_NAME _core)

if(SKBUILD)
  install(TARGETS rankwise_python LIBRARY DESTINATION rankwise COMPONENT python)
  install(TARGETS rankwise_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/configs DESTINATION ${SKBUILD_DATA_DIR}/share/rankwise
    COMPONENT python PATTERN *.trace.json EXCLUDE PATTERN overlap.json EXCLUDE)
endif()

if(RANKWISE_BUILD_TESTS)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/python/double ${PROJECT_BINARY_DIR}/tests/python)
endif()
