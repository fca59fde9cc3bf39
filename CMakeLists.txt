# Driven by setup.py, which passes the OGL_* variables.
cmake_minimum_required(VERSION 3.24)
project(ogl_native LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.14 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi;-fno-math-errno>")
if(OpenMP_CXX_FOUND)
  link_libraries(OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found: the CPU kernels will use one thread.")
endif()

file(GLOB_RECURSE isa_sources CONFIGURE_DEPENDS csrc/cpu/isa/*.cpp)
file(GLOB_RECURSE common_sources CONFIGURE_DEPENDS csrc/*.cpp)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
list(REMOVE_ITEM common_sources ${isa_sources} ${binding_sources})

pybind11_add_module(_ogl_native NO_EXTRAS ${common_sources} ${isa_sources})
target_compile_definitions(_ogl_native PRIVATE OGL_ISA=baseline)

# The bindings compile as one unit: pybind11 costs seconds for each, and a step's checks on its
# tensors are inlined across these files.
add_library(ogl_bindings OBJECT ${binding_sources})
set_target_properties(ogl_bindings PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(ogl_bindings PRIVATE -O2)
target_compile_definitions(ogl_bindings PRIVATE $<TARGET_PROPERTY:_ogl_native,COMPILE_DEFINITIONS>)
target_link_libraries(ogl_bindings PRIVATE pybind11::module)
target_link_libraries(_ogl_native PRIVATE ogl_bindings)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # The linker keeps the first copy it meets of an inline or template function. Archives come after
  # every object, and in this order, so no code ends up calling a copy for a wider instruction set.
  set(avx2_options -mavx2 -mfma -ffp-contract=fast)
  # GCC 12 warns about its own AVX-512 header.
  set(avx512_options ${avx2_options} -mavx512f -mavx512vl -mavx512dq -mavx512bw
    -mprefer-vector-width=512 -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  foreach(isa avx2 avx512)
    add_library(ogl_${isa} STATIC ${isa_sources})
    target_compile_definitions(ogl_${isa} PRIVATE OGL_ISA=${isa} OGL_HAS_AVX)
    target_compile_options(ogl_${isa} PRIVATE ${${isa}_options})
    target_link_libraries(_ogl_native PRIVATE ogl_${isa})
  endforeach()
  target_compile_definitions(_ogl_native PRIVATE OGL_HAS_AVX)
endif()

if(NOT OGL_CUDA_ABSENT)
  set(CMAKE_CUDA_COMPILER ${OGL_NVCC})
  set(CMAKE_CUDA_ARCHITECTURES ${OGL_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  add_library(ogl_cuda STATIC ${cuda_sources})
  target_compile_options(ogl_cuda PRIVATE --threads=0)
  target_compile_definitions(_ogl_native PRIVATE OGL_HAS_CUDA)
  target_link_libraries(_ogl_native PRIVATE ogl_cuda)
else()
  message(STATUS "No CUDA kernels: ${OGL_CUDA_ABSENT}.")
endif()

# Only this small file sees what changes from build to build, so compiler caches keep the rest.
set_source_files_properties(csrc/build_info.cpp PROPERTIES COMPILE_DEFINITIONS
  "OGL_SOURCE_HASH=\"${OGL_SOURCE_HASH}\";OGL_CUDA_ABSENT=\"${OGL_CUDA_ABSENT}\"")
