# The kernels behind a small server in place of the Python extension; see ../remote.py.
cmake_minimum_required(VERSION 3.18)
project(replay LANGUAGES C)

set(MNNCONV_BINDING OFF CACHE BOOL "")
add_subdirectory(../../../.. mnnconv)

get_property(sets DIRECTORY ../../../.. PROPERTY BUILDSYSTEM_TARGETS)
list(FILTER sets INCLUDE REGEX "${LEFT_OUT}")
foreach(name ${sets})
  set_target_properties(${name} PROPERTIES SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/empty.c INCLUDE_DIRECTORIES
                        $<TARGET_PROPERTY:kernels,INCLUDE_DIRECTORIES>)
endforeach()

add_executable(replay replay.c)
target_link_libraries(replay PRIVATE kernels)
