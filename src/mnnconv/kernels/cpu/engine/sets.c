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

/* Most compilers' HAS does not know the features of this leaf. The processor is asked once, as that is slow in a
   virtual machine. */
enum { AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5 };
__attribute__((unused)) static bool has_newer(int feature) {
  static _Atomic int known = -1;
  unsigned eax, ebx, ecx, edx;
  if (known < 0) known = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) ? eax & (AVX_VNNI | AVX512_BF16) : 0;
  return known & feature;
}

#if defined(COMPILES_AVX_VNNI)
#define AVX_VNNI_SET(SET) DOT_FAMILIES(SET, avx_vnni, HAS_AVX2 && has_newer(AVX_VNNI))
#else
#define AVX_VNNI_SET(SET)
#endif

#if defined(BFLOAT16_MODEL)
#define BFLOAT16_SET(SET) SET(half_avx512, avx512, HAS_AVX512)
#elif defined(COMPILES_HALVES)
#define BFLOAT16_SET(SET) SET(half_avx512, avx512, HAS_AVX512 && has_newer(AVX512_BF16))
#else
#define BFLOAT16_SET(SET)
#endif

#define NATIVE_SETS(SET)                                          \
  DOT_FAMILIES(SET, avx512_vnni, HAS_AVX512 && HAS("avx512vnni")) \
  FAMILIES(SET, avx512, HAS_AVX512) BFLOAT16_SET(SET) AVX_VNNI_SET(SET) FAMILIES(SET, avx2, HAS_AVX2)

#elif defined(__aarch64__)
/* HAS(the feature's name on macOS, the word and the bit of it on Linux) */
#if defined(__APPLE__)
static bool has_feature(const char *name) {
  int has = 0;
  size_t length = sizeof has;
  return !sysctlbyname(name, &has, &length, NULL, 0) && has;
}
#define HAS(name, word, bit) has_feature("hw.optional.arm.FEAT_" name)
#elif defined(__linux__)
#define HAS(name, word, bit) (getauxval(word) >> (bit) & 1)
#else
#define HAS(name, word, bit) false
#endif
#define HAS_FLOAT16 HAS("FP16", AT_HWCAP, 10)
#define HAS_DOT HAS("DotProd", AT_HWCAP, 20)

#if defined(COMPILES_I8MM)
#define I8MM_SET(SET) SET(int8_neon_i8mm, neon_i8mm, HAS_DOT && HAS("I8MM", AT_HWCAP2, 13))
#else
#define I8MM_SET(SET)
#endif

#define NATIVE_SETS(SET) \
  I8MM_SET(SET) DOT_FAMILIES(SET, neon_dot, HAS_DOT) FAMILIES(SET, neon, true) SET(half_neon, neon, HAS_FLOAT16)

#else
#define NATIVE_SETS(SET)
#endif

#if defined(BFLOAT16_MODEL)
#define MODELLED_SET(SET) SET(half_portable, portable, true)
#else
#define MODELLED_SET(SET)
#endif

#define DOT_FAMILIES(SET, isa, usable) SET(int8_##isa, isa, usable) SET(blocks_##isa, isa, usable)
#define FAMILIES(SET, isa, usable) \
  SET(float_##isa, isa, usable) SET(image_##isa, isa, usable) DOT_FAMILIES(SET, isa, usable)
#define SETS(SET) NATIVE_SETS(SET) FAMILIES(SET, portable, true) MODELLED_SET(SET)

#define DECLARE(name, isa, usable) extern const declaration *const mnn_##name##_table[];
SETS(DECLARE)

bool find_kernel_set(isize index, kernel_set *found) {
#define DESCRIBE(name, isa, usable) {#name, #isa, mnn_##name##_table, usable},
  const kernel_set sets[] = {SETS(DESCRIBE)};
  if (index >= (isize)(sizeof sets / sizeof *sets)) return false;
  *found = sets[index];
  return true;
}

isize cache_size(int level) {
#if defined(__APPLE__)
  int64_t bytes = 0;
  size_t length = sizeof bytes;
  return sysctlbyname(level == 1 ? "hw.l1dcachesize" : "hw.l2cachesize", &bytes, &length, NULL, 0) ? 0 : bytes;
#elif defined(_SC_LEVEL2_CACHE_SIZE)
  return imax(0, sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE));
#else
  return 0;
#endif
}
