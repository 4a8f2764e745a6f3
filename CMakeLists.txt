cmake_minimum_required(VERSION 3.18)
project(mnnconv LANGUAGES C)

# Tests turn this off, to build the kernels alone for another processor or with sanitizers.
option(MNNCONV_BINDING "Build the Python extension" ON)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CPU ${CMAKE_CURRENT_SOURCE_DIR}/src/mnnconv/kernels/cpu)

find_package(Threads REQUIRED)
add_library(kernels STATIC ${CPU}/engine/program.c ${CPU}/engine/sets.c ${CPU}/engine/threads.c)
target_compile_options(kernels PRIVATE -Wall -Wextra)
target_include_directories(kernels PUBLIC ${CPU})
target_link_libraries(kernels PUBLIC Threads::Threads m)

# Compiles the sources in cpu/<family>/ with the flags that follow. engine/sets.c lists the same names.
function(add_kernel_set name family)
  file(GLOB sources CONFIGURE_DEPENDS ${CPU}/${family}/*.c)
  add_library(${name} OBJECT ${sources})
  target_compile_definitions(${name} PRIVATE KERNEL_SET=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-unused-parameter -ffp-contract=fast -fno-math-errno ${ARGN})
  # Parsing the intrinsics is a third of a build. A compiler cache saves more, but not with precompiled headers.
  list(LENGTH sources count)
  if(count GREATER 1 AND NOT name MATCHES portable AND NOT CMAKE_C_COMPILER_LAUNCHER)
    target_precompile_headers(${name} PRIVATE ${CPU}/vector.h)
  endif()
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# On x86, GCC interleaves independent chains of operations only when asked to.
if(CMAKE_C_COMPILER_ID STREQUAL GNU)
  set_source_files_properties(${CPU}/float/epilogue.c PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
endif()

set(TARGET_PROCESSOR ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(TARGET_PROCESSOR ${CMAKE_OSX_ARCHITECTURES})
endif()

function(add_families isa)
  foreach(family float image int8 blocks)
    add_kernel_set(${family}_${isa} ${family} ${ARGN})
  endforeach()
endfunction()

# The families that gain from a dot product of bytes.
function(add_dot_families isa)
  foreach(family int8 blocks)
    add_kernel_set(${family}_${isa} ${family} -DVECTOR_DOT ${ARGN})
  endforeach()
endfunction()

add_families(portable)
if(TARGET_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(AVX2 -DVECTOR_AVX2 -mavx2 -mfma)
  set(AVX512 -DVECTOR_AVX512 -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_families(avx2 ${AVX2})
  add_families(avx512 ${AVX512})
  add_dot_families(avx512_vnni ${AVX512} -mavx512vnni)
  include(CheckCSourceCompiles)
  check_c_source_compiles([[int main(void) { __asm__("{vex} vpdpbusd %ymm0, %ymm0, %ymm0"); }]] COMPILES_AVX_VNNI)
  if(COMPILES_AVX_VNNI)
    add_dot_families(avx_vnni ${AVX2})
    target_compile_definitions(kernels PRIVATE COMPILES_AVX_VNNI)
  endif()
elseif(TARGET_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_families(neon -DVECTOR_NEON)
  add_dot_families(neon_dot -DVECTOR_NEON -march=armv8.2-a+dotprod)
endif()

if(MNNCONV_BINDING)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  foreach(module _cpu _opencl _sizes)
    set(PYX ${CMAKE_CURRENT_SOURCE_DIR}/src/mnnconv/kernels/${module}.pyx)
    add_custom_command(
      OUTPUT ${module}.c
      COMMAND ${Python_EXECUTABLE} -m cython -3 --module-name mnnconv.kernels.${module} ${PYX} -o ${module}.c
      DEPENDS ${PYX}
      VERBATIM)
    Python_add_library(${module} MODULE WITH_SOABI ${module}.c)
    install(TARGETS ${module} DESTINATION mnnconv/kernels)
  endforeach()
  target_link_libraries(_cpu PRIVATE kernels)
endif()
