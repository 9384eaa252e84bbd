cmake_minimum_required(VERSION 3.24)
project(colofast LANGUAGES CXX)

option(COLOFAST_SANITIZE "Build with AddressSanitizer" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -ffp-contract=fast -fno-math-errno)
include_directories(csrc)
if(COLOFAST_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address)
  add_link_options(-fsanitize=address)
endif()

find_package(OpenMP)  # without it the kernels run on one thread
if(OpenMP_CXX_FOUND AND NOT APPLE)  # on macOS a second OpenMP runtime beside torch's aborts the process
  link_libraries(OpenMP::OpenMP_CXX)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_C NO_EXTRAS csrc/bindings/module.cpp)

# The same sources for each instruction set; the module chooses among them at run time.
function(add_kernels name)
  add_library(${name} OBJECT
    csrc/attention/backward.cpp csrc/attention/forward.cpp csrc/conv/forward.cpp csrc/conv/weight_gradient.cpp
    csrc/group_norm.cpp csrc/kan/kan.cpp csrc/modulated_norm.cpp csrc/sat_mask.cpp csrc/transpose.cpp)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
  target_link_libraries(_C PRIVATE ${name})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512f -mavx512dq -mfma)
endif()
