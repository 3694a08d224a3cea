cmake_minimum_required(VERSION 3.24)
project(ccfftool LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
option(CCFFTOOL_CUDA "Compile the CUDA kernels when nvcc is found" ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_kernels NO_EXTRAS csrc/module.cpp)

if(CCFFTOOL_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(CCFFTOOL_CUDA AND CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  target_sources(_kernels PRIVATE csrc/launch.cu)
  target_compile_definitions(_kernels PRIVATE CCFF_CUDA)
  # A static runtime lets the module import where there is no driver. Each GPU family gets machine
  # code, because a driver that is older than nvcc cannot compile its PTX.
  set_target_properties(_kernels PROPERTIES CUDA_RUNTIME_LIBRARY Static CUDA_ARCHITECTURES all-major)
endif()

install(TARGETS _kernels LIBRARY DESTINATION .)
