/* The vector type of the instruction set being compiled for, and the few operations that C's operators lack.

   Only this and int8/bytes.h name instruction sets. `vf` and `vi` are GCC and Clang vector types, so arithmetic,
   comparisons (giving lanes of -1 or 0) and mixing with scalars are written as plain C.

   vabove(low, x), vbelow(high, x)   x, limited on one side; a NaN in `x` stays
   vload_part, vstore_part           the first n < LANES lanes, touching no memory beyond; other lanes load as zero
   vzip_low, vzip_high               the halves of a0 b0 a1 b1 ...
   vscale(x, n)                      x * 2^n for whole n in [-252, 254] */
#pragma once

#include <math.h>
#include <string.h>

#include "kernel.h"

#if defined(VECTOR_AVX512)
#define LANES 16
#define REGISTERS 32
#elif defined(VECTOR_AVX2)
#define LANES 8
#define REGISTERS 16
#elif defined(VECTOR_NEON)
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

typedef float vf __attribute__((vector_size(LANES * 4)));
typedef int32_t vi __attribute__((vector_size(LANES * 4)));
typedef float unaligned_vf __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

INLINE vf vload(const float *p) { return *(const unaligned_vf *)p; }
INLINE void vstore(float *p, vf v) { *(unaligned_vf *)p = v; }
INLINE vf vsplat(float x) { return x - (vf){0}; }
INLINE vf vselect(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

#if defined(VECTOR_AVX512)
#include <immintrin.h>

INLINE vf vabove(vf low, vf x) { return _mm512_max_ps(low, x); }
INLINE vf vbelow(vf high, vf x) { return _mm512_min_ps(high, x); }
INLINE vf vsqrt(vf x) { return _mm512_sqrt_ps(x); }
INLINE vf vscale(vf x, vf n) { return _mm512_scalef_ps(x, n); }
INLINE vf vload_part(const float *p, isize n) { return _mm512_maskz_loadu_ps((1u << n) - 1, p); }
INLINE void vstore_part(float *p, vf v, isize n) { _mm512_mask_storeu_ps(p, (1u << n) - 1, v); }
INLINE vf vzip_low(vf a, vf b) {
  return _mm512_permutex2var_ps(a, (__m512i)(vi){0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, b);
}
INLINE vf vzip_high(vf a, vf b) {
  return _mm512_permutex2var_ps(a, (__m512i)(vi){8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31}, b);
}

#elif defined(VECTOR_AVX2)
#include <immintrin.h>

INLINE __m256i first_lanes(isize n) { return (__m256i)((vi){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)n); }
INLINE vf vabove(vf low, vf x) { return _mm256_max_ps(low, x); }
INLINE vf vbelow(vf high, vf x) { return _mm256_min_ps(high, x); }
INLINE vf vsqrt(vf x) { return _mm256_sqrt_ps(x); }
INLINE vf vload_part(const float *p, isize n) { return _mm256_maskload_ps(p, first_lanes(n)); }
INLINE void vstore_part(float *p, vf v, isize n) { _mm256_maskstore_ps(p, first_lanes(n), v); }
INLINE vf vzip_low(vf a, vf b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}
INLINE vf vzip_high(vf a, vf b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}

#else
#if defined(VECTOR_NEON)
#include <arm_neon.h>

INLINE vf vabove(vf low, vf x) { return vmaxq_f32(low, x); }
INLINE vf vbelow(vf high, vf x) { return vminq_f32(high, x); }
INLINE vf vsqrt(vf x) { return vsqrtq_f32(x); }
#else
INLINE vf vabove(vf low, vf x) { return vselect(x < low, low, x); }
INLINE vf vbelow(vf high, vf x) { return vselect(x > high, high, x); }
INLINE vf vsqrt(vf x) { return (vf){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
#endif

INLINE vf vzip_low(vf a, vf b) { return (vf){a[0], b[0], a[1], b[1]}; }
INLINE vf vzip_high(vf a, vf b) { return (vf){a[2], b[2], a[3], b[3]}; }
INLINE vf vload_part(const float *p, isize n) { return (vf){p[0], n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, 0}; }
INLINE void vstore_part(float *p, vf v, isize n) {
  p[0] = v[0];
  if (n > 1) p[1] = v[1];
  if (n > 2) p[2] = v[2];
}
#endif

/* `v`, in a register. Without this GCC repeats a load in each instruction that uses its result. */
INLINE vf vheld(vf v) {
#if defined(__x86_64__)
  __asm__("" : "+v"(v));
#endif
  return v;
}

#if !defined(VECTOR_AVX512)
/* In two steps, as 2^n alone may lie outside float's range. */
INLINE vf vscale(vf x, vf n) {
  const vi whole = __builtin_convertvector(vselect(n == n, n, vsplat(0)), vi), half = whole >> 1;
  return x * (vf)((half + 127) << 23) * (vf)((whole - half + 127) << 23);
}
#endif

/* The first `n` lanes, or all where there are fewer lanes than that. `n` is positive. */
INLINE vf vload_n(const float *p, isize n) { return __builtin_expect(n >= LANES, 1) ? vload(p) : vload_part(p, n); }
INLINE void vstore_n(float *p, vf v, isize n) {
  if (__builtin_expect(n >= LANES, 1)) vstore(p, v);
  else vstore_part(p, v, n);
}

/* `v` with `filler` in all lanes from `n` on. */
INLINE vf vkeep(vf v, isize n, vf filler) {
  if (n >= LANES) return v;
  vi lane;
  UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
  return vselect(lane < (int32_t)n, v, filler);
}

INLINE vf vclip(vf x, vf low, vf high) { return vbelow(high, vabove(low, x)); }
INLINE vf vabs(vf x) { return (vf)((vi)x & INT32_MAX); }
INLINE vf vcopysign(vf magnitude, vf sign) { return (vf)((vi)magnitude | ((vi)sign & INT32_MIN)); }

/* A NaN in either operand gives NaN. */
INLINE vf vmax(vf a, vf b) { return vselect(a != a, a, vabove(a, b)); }
INLINE vf vmin(vf a, vf b) { return vselect(a != a, a, vbelow(a, b)); }
INLINE vf vadd(vf a, vf b) { return a + b; }
INLINE vf vmul(vf a, vf b) { return a * b; }

/* Combines all lanes. Each round of zips pairs every lane with the one half a vector away. */
INLINE float vfold(vf combine(vf, vf), vf v) {
  UNROLL for (int width = LANES; width > 1; width /= 2) v = combine(vzip_low(v, v), vzip_high(v, v));
  return v[0];
}

INLINE void vtranspose(vf v[LANES]) {
  UNROLL for (int width = LANES; width > 1; width /= 2) {
    vf zipped[LANES];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = vzip_low(v[i], v[i + LANES / 2]);
      zipped[2 * i + 1] = vzip_high(v[i], v[i + LANES / 2]);
    }
    UNROLL for (int i = 0; i < LANES; i++) v[i] = zipped[i];
  }
}
