/* Vectors of halves: all that the half-precision product knows of an instruction set.

   vnarrow(a, b)               the lanes of `a` and then of `b`, rounded to the nearest even
   vunit(largest)              the power of two that numbers up to `largest` are divided by before that
   arrange_pairs               two rows of a panel as one row of pairs, in the order that `vdot_pairs` wants
   vdot_pairs(sum, x, w, ...)  a partial sum, plus the pair at `x` times vector `n` of such a row
   add_partial_sums            adds a row of those to floats, after at most MAX_PARTIAL_PAIRS pairs. Only if SCALED:
                               otherwise they are floats already */
#pragma once

#include "../vector.h"

/* 2 * LANES halves. They are loaded and stored as the floats whose place they take. */
typedef vf vh;

#if defined(VECTOR_NEON)
/* float16 ends at 65504, and a sum of many loses the later ones. So each row of the input and each column of weights
   is scaled until its largest lies in [8, 16), and partial sums are short: two together stay within 2^14. */
#define SCALED 1
#define MAX_PARTIAL_PAIRS 32

INLINE vh vnarrow(vf a, vf b) { return (vh)vcvt_high_f16_f32(vcvt_f16_f32(a), b); }

/* The unit and its reciprocal are normal numbers, whatever `largest` is. */
INLINE vf vunit(vf largest) {
  const vi exponent = vminq_s32(vmaxq_s32((vi)largest >> 23 & 255, vdupq_n_s32(4)), vdupq_n_s32(254));
  return (vf)((exponent - 3) << 23);
}

/* A lane of a register can multiply a whole vector. So two vectors hold eight columns: the first of their upper row,
   and the second of their lower. A vector that is left over holds four columns' pairs. */
INLINE bool is_left_over(int n, int vectors) { return n == vectors - 1 && n % 2 == 0; }

INLINE vh arrange_pairs(const vf *upper, const vf *lower, int n, int vectors) {
  if (is_left_over(n, vectors)) return vnarrow(vzip_low(upper[n], lower[n]), vzip_high(upper[n], lower[n]));
  return n % 2 ? vnarrow(lower[n - 1], lower[n]) : vnarrow(upper[n], upper[n + 1]);
}

INLINE vh vdot_pairs(vh sum, const float *x, vh w, int n, int vectors) {
#if defined(__clang__)
  const float16x8_t pair = (float16x8_t)vdupq_n_f32(*x);
  if (is_left_over(n, vectors)) sum = (vh)vfmaq_f16((float16x8_t)sum, (float16x8_t)w, pair);
  else sum = (vh)vfmaq_n_f16((float16x8_t)sum, (float16x8_t)w, pair[n % 2]);
#else /* GCC copies the sums around each intrinsic */
  if (is_left_over(n, vectors)) __asm__("fmla %0.8h, %1.8h, %2.8h" : "+w"(sum) : "w"(w), "w"(vdupq_n_f32(*x)));
  else if (n % 2) __asm__("fmla %0.8h, %1.8h, %2.h[1]" : "+w"(sum) : "w"(w), "x"(*x));
  else __asm__("fmla %0.8h, %1.8h, %2.h[0]" : "+w"(sum) : "w"(w), "x"(*x));
#endif
  return sum;
}

INLINE vf vwiden(vh x, bool high) {
  return high ? vcvt_high_f32_f16((float16x8_t)x) : vcvt_f32_f16(vget_low_f16((float16x8_t)x));
}

INLINE void add_partial_sums(vf *total, const vh *partial, int vectors) {
  UNROLL for (int n = 0; n + 1 < vectors; n += 2) {
    const vh both = (vh)vaddq_f16((float16x8_t)partial[n], (float16x8_t)partial[n + 1]);
    total[n] += vwiden(both, false);
    total[n + 1] += vwiden(both, true);
  }
  const int last = vectors - 1;
  if (is_left_over(last, vectors)) total[last] += vpaddq_f32(vwiden(partial[last], false), vwiden(partial[last], true));
}

#else
/* bfloat16 has the range of a float, and its products are summed as floats. */
#define SCALED 0

#if defined(BFLOAT16_MODEL) /* the two instructions in C, for tests on processors that lack them */
#include BFLOAT16_MODEL
#else
INLINE vh vcvtne2ps2bf16(vf high, vf low) { return (vh)_mm512_cvtne2ps_pbh(high, low); }
INLINE vf vdpbf16ps(vf sum, vh a, vh b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#endif

INLINE vh vnarrow(vf a, vf b) { return vcvtne2ps2bf16(b, a); }
INLINE vf vunit(vf largest) { return vsplat(1); }

INLINE vh arrange_pairs(const vf *upper, const vf *lower, int n, int vectors) {
  return vnarrow(vzip_low(upper[n], lower[n]), vzip_high(upper[n], lower[n]));
}

/* The pair is copied as an integer: as a float it may be a denormal number or a NaN. */
INLINE vf vdot_pairs(vf sum, const float *x, vh w, int n, int vectors) {
  int32_t pair;
  memcpy(&pair, x, sizeof pair);
  return vdpbf16ps(sum, (vh)((vi){0} + pair), w);
}
#endif
