cmake_minimum_required(VERSION 3.24)
project(colofast LANGUAGES CXX)

set(COLOFAST_SANITIZE "" CACHE STRING "The instruction sets to build with GCC's AddressSanitizer, such as portable;avx2")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -ffp-contract=fast -fno-math-errno)
include_directories(csrc)
if(COLOFAST_SANITIZE)
  # The same checks, as calls: inline, they take more than twice as long to compile.
  add_compile_options(-O1 -g1 -fsanitize=address --param=asan-instrumentation-with-call-threshold=0)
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
  if(COLOFAST_SANITIZE AND NOT name IN_LIST COLOFAST_SANITIZE)  # it will not run, so it need only link
    target_compile_options(${name} PRIVATE -O0 -g0 -fno-sanitize=address)
  endif()
  target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
  target_link_libraries(_C PRIVATE ${name})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512f -mavx512dq -mfma)
endif()
