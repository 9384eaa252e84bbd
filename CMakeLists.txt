cmake_minimum_required(VERSION 3.24)
project(colofast LANGUAGES CXX)

option(COLOFAST_SANITIZE "Build the AddressSanitizer test program instead of the Python module" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -ffp-contract=fast)
if(COLOFAST_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address)
  add_link_options(-fsanitize=address)
endif()

add_library(kan STATIC csrc/dispatch.cpp)
target_include_directories(kan PUBLIC csrc)
find_package(OpenMP)  # without it the kernels run on one thread
if(OpenMP_CXX_FOUND AND NOT APPLE)  # on macOS a second OpenMP runtime beside torch's aborts the process
  link_libraries(OpenMP::OpenMP_CXX)
endif()

# The same source for each instruction set; dispatch.cpp chooses among them at run time.
function(add_kernels name)
  add_library(kan_${name} OBJECT csrc/kernels.cpp)
  target_compile_options(kan_${name} PRIVATE ${ARGN})
  target_compile_definitions(kan_${name} PRIVATE KERNELS=${name}_kernels INSTRUCTION_SET="${name}")
  target_link_libraries(kan PRIVATE kan_${name})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512f -mavx512dq -mfma)
endif()

if(COLOFAST_SANITIZE)
  add_executable(generated_layers tests/native/generated_layers.cpp)
  target_link_libraries(generated_layers PRIVATE kan)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_C NO_EXTRAS csrc/bindings.cpp)
  target_link_libraries(_C PRIVATE kan)
endif()
