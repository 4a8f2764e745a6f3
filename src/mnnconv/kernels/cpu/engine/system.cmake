# What this system's compiler and linker need.
if(MSVC)
  message(FATAL_ERROR "The kernels use GNU C vectors, which cl and clang-cl cannot build here. "
                      "Use MinGW-w64's gcc or LLVM's clang: set CC to it, and CMAKE_GENERATOR to Ninja.")
endif()
if(NOT WIN32)
  find_package(Threads REQUIRED)
endif()

# For every target with kernels or the engine in it.
function(mnn_use_system target)
  if(NOT WIN32)
    target_link_libraries(${target} PRIVATE Threads::Threads m)
  elseif(CMAKE_C_COMPILER_ID STREQUAL "GNU")
    # GCC spills AVX registers with aligned moves, to a stack that it aligns to 16 bytes only. It takes binutils 2.38.
    target_compile_options(${target} PRIVATE -Wa,-muse-unaligned-vector-move)
  endif()
endfunction()
