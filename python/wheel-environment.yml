# What scripts/build-wheel builds with. The compiler's C library is glibc 2.28, as in RHEL 8.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=13
  - sysroot_linux-64=2.28
  - ccache
  - cmake
  - ninja
  - patchelf
  - python=3.12
  - pip
  # These are linked in. CUDA 12's runtime works with the drivers of both CUDA 12 and CUDA 13.
  - cli11
  - cuda-cudart-static
  - cuda-nvcc-impl
  - cuda-version=12.9
  - dlpack
  - eigen
  - fmt
  - libboost-devel
  - libopenssl-static
  - nccl
  - nlohmann_json
  - spdlog>=1.15
  - xxhash
