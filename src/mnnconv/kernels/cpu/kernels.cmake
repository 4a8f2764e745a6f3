# How the kernels are compiled, in mnnconv's own build and in the projects that `mnnconv compile` writes.
include("${CMAKE_CURRENT_LIST_DIR}/engine/system.cmake")
set(MNN_KERNELS "${CMAKE_CURRENT_LIST_DIR}")

# The flags of each instruction set.
set(MNN_FLAGS_avx2 -DVECTOR_AVX2 -mavx2 -mfma)
set(MNN_FLAGS_avx_vnni -DVECTOR_DOT ${MNN_FLAGS_avx2})
set(MNN_FLAGS_avx512 -DVECTOR_AVX512 -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(MNN_FLAGS_avx512_vnni -DVECTOR_DOT ${MNN_FLAGS_avx512} -mavx512vnni)
set(MNN_FLAGS_neon -DVECTOR_NEON)
set(MNN_FLAGS_neon_dot -DVECTOR_DOT -DVECTOR_NEON -march=armv8.2-a+dotprod)
# GCC would put all of a step's loads first, and then has no registers left for the sums.
set(MNN_IN_ORDER $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
set(MNN_FLAGS_neon_i8mm -DVECTOR_NEON -DVECTOR_DOT -DVECTOR_MATRIX -march=armv8.2-a+dotprod+i8mm ${MNN_IN_ORDER})

# What one family adds to those.
set(MNN_FLAGS_half_avx512 -mavx512bf16)
set(MNN_FLAGS_half_neon -march=armv8.2-a+fp16 ${MNN_IN_ORDER})

# On x86, GCC interleaves independent chains of operations only when asked to.
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties("${MNN_KERNELS}/float/epilogue.c"
                              PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
endif()

# Compiles the sources that follow, of one family, for one instruction set. Their symbols start with mnn_<target>.
function(mnn_add_kernels target family isa)
  add_library(${target} OBJECT ${ARGN})
  mnn_use_system(${target})
  target_compile_definitions(${target} PRIVATE KERNEL_SET=${target})
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-unused-parameter -ffp-contract=fast -fno-math-errno
                         ${MNN_FLAGS_${isa}} ${MNN_FLAGS_${family}_${isa}})
  # Parsing the intrinsics is a third of a build. A compiler cache saves more, but not with precompiled headers.
  list(LENGTH ARGN count)
  if(count GREATER 1 AND NOT isa STREQUAL "portable" AND NOT CMAKE_C_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE "${MNN_KERNELS}/vector.h")
  endif()
endfunction()
