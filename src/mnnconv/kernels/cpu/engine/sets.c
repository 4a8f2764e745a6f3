#include "sets.h"

#include <unistd.h>
#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#endif

/* SET(name as in CMakeLists.txt, instruction set, whether the processor and the system support it) */
#if defined(__x86_64__)
#include <cpuid.h>

#define HAS(feature) __builtin_cpu_supports(feature)
#define HAS_AVX2 (HAS("avx2") && HAS("fma"))
#define HAS_AVX512 (HAS_AVX2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))

#if defined(COMPILES_AVX_VNNI)
/* Most compilers' HAS does not know it. The processor is asked once, as that is slow in a virtual machine. */
static bool has_avx_vnni(void) {
  static _Atomic int known = -1;
  unsigned eax, ebx, ecx, edx;
  if (known < 0) known = HAS_AVX2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
  return known;
}
#define AVX_VNNI_SET(SET) DOT_FAMILIES(SET, avx_vnni, has_avx_vnni())
#else
#define AVX_VNNI_SET(SET)
#endif

#define NATIVE_SETS(SET)                                          \
  DOT_FAMILIES(SET, avx512_vnni, HAS_AVX512 && HAS("avx512vnni")) \
  FAMILIES(SET, avx512, HAS_AVX512) AVX_VNNI_SET(SET) FAMILIES(SET, avx2, HAS_AVX2)

#elif defined(__aarch64__)
static bool has_dot_product(void) {
#if defined(__APPLE__)
  int has = 0;
  size_t length = sizeof has;
  return !sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &length, NULL, 0) && has;
#elif defined(HWCAP_ASIMDDP)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}
#define NATIVE_SETS(SET) DOT_FAMILIES(SET, neon_dot, has_dot_product()) FAMILIES(SET, neon, true)

#else
#define NATIVE_SETS(SET)
#endif

#define DOT_FAMILIES(SET, isa, usable) SET(int8_##isa, isa, usable) SET(blocks_##isa, isa, usable)
#define FAMILIES(SET, isa, usable) \
  SET(float_##isa, isa, usable) SET(image_##isa, isa, usable) DOT_FAMILIES(SET, isa, usable)
#define SETS(SET) NATIVE_SETS(SET) FAMILIES(SET, portable, true)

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
