#include "sets.h"

#include "system.h"

/* SET(name as in CMakeLists.txt, instruction set, the features that it needs) */
#if defined(__x86_64__)
#if defined(COMPILES_AVX_VNNI)
#define AVX_VNNI_SET(SET) DOT_FAMILIES(SET, avx_vnni, CPU_AVX_VNNI)
#else
#define AVX_VNNI_SET(SET)
#endif

#if defined(BFLOAT16_MODEL)
#define BFLOAT16_SET(SET) SET(half_avx512, avx512, CPU_AVX512)
#elif defined(COMPILES_HALVES)
#define BFLOAT16_SET(SET) SET(half_avx512, avx512, CPU_BFLOAT16)
#else
#define BFLOAT16_SET(SET)
#endif

#define NATIVE_SETS(SET)                          \
  DOT_FAMILIES(SET, avx512_vnni, CPU_AVX512_VNNI) \
  FAMILIES(SET, avx512, CPU_AVX512) BFLOAT16_SET(SET) AVX_VNNI_SET(SET) FAMILIES(SET, avx2, CPU_AVX2)

#elif defined(__aarch64__)
#if defined(COMPILES_I8MM)
#define I8MM_SET(SET) SET(int8_neon_i8mm, neon_i8mm, CPU_I8MM)
#else
#define I8MM_SET(SET)
#endif

#define NATIVE_SETS(SET) \
  I8MM_SET(SET) DOT_FAMILIES(SET, neon_dot, CPU_DOT) FAMILIES(SET, neon, CPU_NEON) SET(half_neon, neon, CPU_FLOAT16)

#else
#define NATIVE_SETS(SET)
#endif

#if defined(BFLOAT16_MODEL)
#define MODELLED_SET(SET) SET(half_portable, portable, 0)
#else
#define MODELLED_SET(SET)
#endif

#define DOT_FAMILIES(SET, isa, needs) SET(int8_##isa, isa, needs) SET(blocks_##isa, isa, needs)
#define FAMILIES(SET, isa, needs) \
  SET(float_##isa, isa, needs) SET(image_##isa, isa, needs) DOT_FAMILIES(SET, isa, needs)
#define SETS(SET) NATIVE_SETS(SET) FAMILIES(SET, portable, 0) MODELLED_SET(SET)

#define DECLARE(name, isa, needs) extern const declaration *const mnn_##name##_table[];
SETS(DECLARE)

bool has_features(int needs) {
  static _Atomic int features = -1;
  if (features < 0) features = (int)processor_features();
  return (features & needs) == needs;
}

bool find_kernel_set(isize index, kernel_set *found) {
#define DESCRIBE(name, isa, needs) {#name, #isa, mnn_##name##_table, has_features(needs)},
  const kernel_set sets[] = {SETS(DESCRIBE)};
  if (index >= (isize)(sizeof sets / sizeof *sets)) return false;
  *found = sets[index];
  return true;
}
