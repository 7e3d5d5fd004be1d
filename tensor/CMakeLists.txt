rankwise_library(tensor
  src/convert.cpp src/dlpack.cpp src/dtype.cpp src/fold.cpp src/fold_kernel.cpp src/inspect.cpp src/shape.cpp
  src/tensor.cpp)
target_link_libraries(rankwise_tensor PRIVATE $<BUILD_INTERFACE:dlpack::dlpack>)

# The loops are vectorised only at -O3, and those that select between floats only where the compiler
# may assume no traps. That changes no value, and the kernels run with traps masked.
set_source_files_properties(src/fold_kernel.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<NOT:$<CONFIG:Debug>>:-O3>;-fno-trapping-math")
