# The kernels behind a small server in place of the Python extension; see ../remote.py.
cmake_minimum_required(VERSION 3.18)
project(replay LANGUAGES C)

set(MNNCONV_BINDING OFF CACHE BOOL "")
add_subdirectory(../../../.. mnnconv)
add_executable(replay replay.c)
target_link_libraries(replay PRIVATE kernels)
