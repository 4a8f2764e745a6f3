#include "sets.h"

#include <unistd.h>
#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif

/* SET(name as in CMakeLists.txt, instruction set, whether the processor and the system support it) */
#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
#define HAS_AVX2 (HAS("avx2") && HAS("fma"))
#define HAS_AVX512 (HAS_AVX2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
#define NATIVE_SETS(SET)                \
  SET(float_avx512, avx512, HAS_AVX512) \
  SET(float_avx2, avx2, HAS_AVX2)       \
  SET(image_avx512, avx512, HAS_AVX512) \
  SET(image_avx2, avx2, HAS_AVX2)
#elif defined(__aarch64__)
#define NATIVE_SETS(SET) SET(float_neon, neon, true) SET(image_neon, neon, true)
#else
#define NATIVE_SETS(SET)
#endif

#define SETS(SET) NATIVE_SETS(SET) SET(float_portable, portable, true) SET(image_portable, portable, true)

#define DECLARE(name, isa, usable) extern const declaration *const mnn_##name##_table[];
SETS(DECLARE)

bool find_kernel_set(isize index, kernel_set *found) {
#define DESCRIBE(name, isa, usable) {#name, #isa, mnn_##name##_table, usable},
  const kernel_set sets[] = {SETS(DESCRIBE)};
  if (index >= (isize)(sizeof sets / sizeof *sets)) return false;
  *found = sets[index];
  return true;
}

isize second_level_cache(void) {
#if defined(__APPLE__)
  int64_t bytes = 0;
  size_t length = sizeof bytes;
  return sysctlbyname("hw.l2cachesize", &bytes, &length, NULL, 0) ? 0 : bytes;
#elif defined(_SC_LEVEL2_CACHE_SIZE)
  return imax(0, sysconf(_SC_LEVEL2_CACHE_SIZE));
#else
  return 0;
#endif
}
