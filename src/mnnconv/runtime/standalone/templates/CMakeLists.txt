# Written by mnnconv @VERSION@. Another project takes the library with add_subdirectory(), and links mnn_model.
cmake_minimum_required(VERSION 3.18)
project(mnn_model LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_UNITY_BUILD OFF)
add_compile_options(-fno-fast-math) # in case the app asks for it: the kernels rely on infinities and NaNs
include(kernels/kernels.cmake)

set(architecture "@ARCHITECTURE@")
if(architecture)
  include(CheckSymbolExists)
  check_symbol_exists(__${architecture}__ "" mnn_model_builds_for_${architecture})
  if(NOT mnn_model_builds_for_${architecture})
    message(FATAL_ERROR "This model was compiled with --isa @ISA@, but ${CMAKE_C_COMPILER} does not build for "
                        "${architecture}. Name a cross compiler in a new build folder, or choose another --isa.")
  endif()
endif()

@ADD_KERNELS@

add_library(mnn_model STATIC src/model.c src/weights.c @ENGINE_FILES@)
target_include_directories(mnn_model PUBLIC include PRIVATE src)
mnn_use_system(mnn_model)
set_source_files_properties(src/weights.c PROPERTIES
                            OBJECT_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/src/mnn_model.bin" COMPILE_OPTIONS -fno-lto)

# The engine's functions get names of their own, so that several models link into one program.
set(renamed)
foreach(function@ENGINE_FUNCTIONS@)
  list(APPEND renamed ${function}=mnn_model_engine_${function})
endforeach()
target_compile_definitions(mnn_model PRIVATE ${renamed})

# The kernels are many times slower unless they are optimised, so they are in every kind of build.
set(MNN_OPTIMIZATION -O3 CACHE STRING "How compiled models are optimised")
set(kernel_targets @KERNEL_TARGETS@)
foreach(target ${kernel_targets})
  target_sources(mnn_model PRIVATE $<TARGET_OBJECTS:${target}>)
endforeach()
foreach(target mnn_model ${kernel_targets})
  target_compile_options(${target} PRIVATE ${MNN_OPTIMIZATION})
endforeach()

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  add_executable(run src/run.c)
  target_compile_definitions(run PRIVATE ${renamed})
  target_link_libraries(run PRIVATE mnn_model)
endif()
