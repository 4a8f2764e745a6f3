# What this system's compiler and linker need. Every target with kernels or the engine in it links `system`.
if(MSVC)
  message(FATAL_ERROR "The kernels use GNU C vectors, which cl and clang-cl cannot build here. "
                      "Use MinGW-w64's gcc or LLVM's clang: set CC to it, and CMAKE_GENERATOR to Ninja.")
endif()

add_library(system INTERFACE)
if(NOT WIN32)
  find_package(Threads REQUIRED)
  target_link_libraries(system INTERFACE Threads::Threads m)
elseif(CMAKE_C_COMPILER_ID STREQUAL GNU)
  # GCC spills AVX registers with aligned moves, to a stack that it aligns to 16 bytes only. It takes binutils 2.38.
  target_compile_options(system INTERFACE -Wa,-muse-unaligned-vector-move)
  target_link_options(system INTERFACE -static)
endif()
