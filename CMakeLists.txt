cmake_minimum_required(VERSION 3.26)
project(fastbackend LANGUAGES CXX)

option(FASTBACKEND_BOUNDED_WAITS "Make a stuck barrier wait print its name and trap" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

function(ask_python result code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

# The machine's own nvcc if it is CUDA 13, and otherwise the one from PyPI.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(machine_nvcc nvcc PATHS /usr/local/cuda/bin NO_CACHE)
  if(machine_nvcc)
    execute_process(COMMAND "${machine_nvcc}" --version OUTPUT_VARIABLE nvcc_version)
  endif()
  if(nvcc_version MATCHES "release 13\\.")
    set(CMAKE_CUDA_COMPILER "${machine_nvcc}")
  else()
    ask_python(toolkit "import nvidia.cu13; print(next(iter(nvidia.cu13.__path__)))")
    set(CMAKE_CUDA_COMPILER "${toolkit}/bin/nvcc")
    string(APPEND CMAKE_CUDA_FLAGS " -L${toolkit}/lib")
  endif()
endif()
set(CMAKE_CUDA_ARCHITECTURES 90a-real 100a-real)
enable_language(CUDA)

ask_python(tvm_ffi "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)
if(FASTBACKEND_BOUNDED_WAITS)
  add_compile_definitions(FASTBACKEND_BOUNDED_WAITS)
endif()

# What lies in an sm90/ or sm100/ folder is built for that chip alone, and the rest for both. The GEMM's formats are
# Hopper's.
foreach(chip 90 100)
  file(GLOB sources CONFIGURE_DEPENDS csrc/*/sm${chip}/*.cu)
  add_library(sm${chip} OBJECT ${sources})
  set_target_properties(sm${chip} PROPERTIES CUDA_ARCHITECTURES ${chip}a-real)
endforeach()
file(GLOB formats CONFIGURE_DEPENDS csrc/gemm/formats/*.cu)
target_sources(sm90 PRIVATE ${formats})

add_library(fastbackend MODULE
  csrc/attention/attention.cu
  csrc/attention/plan/launch.cu
  csrc/bindings/arguments.cc
  csrc/bindings/attention.cc
  csrc/bindings/attention_plan.cc
  csrc/bindings/experts.cc
  csrc/bindings/fused.cc
  csrc/bindings/gemm.cc
  csrc/bindings/gemm_configs.cc
  csrc/common/launch.cc
  csrc/experts/experts.cc
  csrc/experts/route.cu
  csrc/fused/quantize.cu
  csrc/fused/rms_norm.cu
  csrc/fused/write_kv.cu
  csrc/gemm/cost.cc
  csrc/gemm/formats/list.cc
  csrc/gemm/gemm.cu
  csrc/gemm/launches.cc)
target_include_directories(fastbackend SYSTEM PRIVATE "${tvm_ffi}/include" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# Importing tvm_ffi loads this library first, so no path to it is needed at run time.
target_link_directories(fastbackend PRIVATE "${tvm_ffi}/lib")
target_link_libraries(fastbackend PRIVATE sm90 sm100 tvm_ffi)
target_link_options(fastbackend PRIVATE LINKER:--exclude-libs,ALL)

install(TARGETS fastbackend DESTINATION fastbackend)
