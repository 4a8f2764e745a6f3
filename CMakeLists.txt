cmake_minimum_required(VERSION 3.18)
project(mnnconv LANGUAGES C)

# Tests turn this off, to build the kernels alone for another processor or with sanitizers.
option(MNNCONV_BINDING "Build the Python extension" ON)
set(MNNCONV_BFLOAT16_MODEL "" CACHE FILEPATH "For tests: a header that stands in for the bfloat16 instructions")

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CPU ${CMAKE_CURRENT_SOURCE_DIR}/src/mnnconv/kernels/cpu)

include(${CPU}/kernels.cmake)
add_library(kernels STATIC ${CPU}/engine/program.c ${CPU}/engine/sets.c ${CPU}/engine/system.c ${CPU}/engine/threads.c)
target_compile_options(kernels PRIVATE -Wall -Wextra)
target_include_directories(kernels PUBLIC ${CPU})
mnn_use_system(kernels)
if(MINGW) # nothing may need MinGW's DLLs
  target_link_options(kernels INTERFACE -static)
endif()

# Compiles all of each family that follows for one instruction set. engine/sets.c lists the same names.
function(add_kernel_sets isa)
  foreach(family ${ARGN})
    file(GLOB sources CONFIGURE_DEPENDS ${CPU}/${family}/*.c)
    mnn_add_kernels(${family}_${isa} ${family} ${isa} ${sources})
    target_sources(kernels PRIVATE $<TARGET_OBJECTS:${family}_${isa}>)
  endforeach()
endfunction()

set(DOT_FAMILIES int8 blocks) # those that gain from a dot product of bytes
set(FAMILIES float image ${DOT_FAMILIES})

set(TARGET_PROCESSOR ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(TARGET_PROCESSOR ${CMAKE_OSX_ARCHITECTURES})
endif()

# The product on halves, which the float kernels of the same instruction set call.
function(add_halves isa)
  add_kernel_sets(${isa} half)
  target_compile_definitions(half_${isa} PRIVATE HALF_SET=half_${isa} ${MODEL})
  target_compile_definitions(float_${isa} PRIVATE HALF_SET=half_${isa})
  target_compile_definitions(kernels PRIVATE COMPILES_HALVES ${MODEL})
endfunction()

include(CheckCCompilerFlag)
add_kernel_sets(portable ${FAMILIES})
if(MNNCONV_BFLOAT16_MODEL)
  set(MODEL BFLOAT16_MODEL="${MNNCONV_BFLOAT16_MODEL}")
  unset(MNN_FLAGS_half_avx512)
  add_halves(portable)
endif()
if(TARGET_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernel_sets(avx2 ${FAMILIES})
  add_kernel_sets(avx512 ${FAMILIES})
  add_kernel_sets(avx512_vnni ${DOT_FAMILIES})
  include(CheckCSourceCompiles)
  check_c_source_compiles([[int main(void) { __asm__("{vex} vpdpbusd %ymm0, %ymm0, %ymm0"); }]] COMPILES_AVX_VNNI)
  if(COMPILES_AVX_VNNI)
    add_kernel_sets(avx_vnni ${DOT_FAMILIES})
    target_compile_definitions(kernels PRIVATE COMPILES_AVX_VNNI)
  endif()
  check_c_compiler_flag(-mavx512bf16 COMPILES_BFLOAT16)
  if(COMPILES_BFLOAT16 OR MNNCONV_BFLOAT16_MODEL)
    add_halves(avx512)
  endif()
elseif(TARGET_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  add_kernel_sets(neon ${FAMILIES})
  add_kernel_sets(neon_dot ${DOT_FAMILIES})
  add_halves(neon)
  check_c_compiler_flag(-march=armv8.2-a+i8mm COMPILES_I8MM)
  if(COMPILES_I8MM)
    add_kernel_sets(neon_i8mm int8)
    target_compile_definitions(kernels PRIVATE COMPILES_I8MM)
  endif()
endif()

if(MNNCONV_BINDING)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  foreach(module _cpu _opencl _sizes _webgpu _tables)
    set(PYX ${CMAKE_CURRENT_SOURCE_DIR}/src/mnnconv/kernels/${module}.pyx)
    add_custom_command(
      OUTPUT ${module}.c
      COMMAND ${Python_EXECUTABLE} -m cython -3 --module-name mnnconv.kernels.${module} ${PYX} -o ${module}.c
      DEPENDS ${PYX}
      VERBATIM)
    Python_add_library(${module} MODULE WITH_SOABI ${module}.c)
    if(MINGW) # before 3.12, Python's headers define MS_WIN64 for Microsoft's compiler only
      target_compile_definitions(${module} PRIVATE MS_WIN64=)
      target_link_options(${module} PRIVATE -static)
    endif()
    install(TARGETS ${module} DESTINATION mnnconv/kernels)
  endforeach()
  target_link_libraries(_cpu PRIVATE kernels)
endif()
