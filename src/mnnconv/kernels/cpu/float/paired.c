#include "paired.h"

#if defined(VECTOR_AVX512)
#define TILE_ROWS(vectors) ((vectors) == 4 ? 5 : (vectors) == 3 ? 6 : MAX_ROWS)
#include "tiles.h"

/* Where a staged row has these, from its first number. */
enum { UNIT = -1, CORRECTION = -2 };

/* y = x * features * factor, with its correction. Gives the sum of its squares.
   Each number is multiplied by the one before it, and the lanes in which that is a pair are picked at the end. */
INLINE float stage_row(const float *x, const float *features, isize depth, float factor, float *y) {
  vf squares[GROUP] = {0}, products[GROUP] = {0}, last = {0};
  for (isize k = 0; k < depth; k += GROUP * LANES)
    UNROLL for (int j = 0; j < GROUP; j++) {
      const isize at = k + j * LANES;
      if (at >= depth) break;
      const vf v = vload_n(x + at, depth - at) * vload(features + at) * factor;
      vstore(y + at, v);
      squares[j] += v * v;
      products[j] += v * (vf)_mm512_alignr_epi32((__m512i)v, (__m512i)last, LANES - 1);
      last = v;
    }
  const vf pairs = _mm512_mask_mov_ps(_mm512_mask_mov_ps(products[0], 0x2492, products[1]), 0x9249, products[2]);
  y[CORRECTION] = -_mm512_reduce_add_ps(pairs);
  return _mm512_reduce_add_ps(squares[0] + squares[1] + squares[2]);
}

/* Brings a staged row's root mean square into [1, 2). Gives what it was divided by. */
INLINE float normalize_row(float *y, isize depth, float mean_square) {
  const vi exponent = (((vi)vsplat(mean_square) >> 23 & 255) - 127) >> 1;
  const vf factor = (vf)((127 - exponent) << 23);
  for (isize k = 0; k < depth; k += LANES) vstore(y + k, vload(y + k) * factor);
  y[CORRECTION] = y[CORRECTION] * factor[0] * factor[0];
  return ((vf)((127 + exponent) << 23))[0];
}

/* Several rows are staged before any is normalized, as that has to wait for the sum. A row whose squares leave the
   range of floats is staged again. Zeros then get a unit of 0, and so give exactly the bias. */
void scale_rows(const product *given) {
  const product copy = *given, *p = &copy; /* which no store can alias */
  enum { TOGETHER = 4 };
  const isize depth = p->w.depth;
  const float share = 1.0f / (float)depth;
  for (isize first = 0; first < p->rows; first += TOGETHER) {
    const isize count = imin(TOGETHER, p->rows - first);
    float squares[TOGETHER];
    for (isize i = 0; i < count; i++)
      squares[i] = stage_row(input_row(p, first + i), p->w.scales, depth, 1, staged_row(p, first + i));
    for (isize i = 0; i < count; i++) {
      float *y = staged_row(p, first + i), unit = 1;
      if (__builtin_expect(!(squares[i] > 0x1p-80f && squares[i] < 0x1p100f), 0)) {
        unit = squares[i] > 1 ? 0x1p90f : 0x1p-90f;
        squares[i] = stage_row(input_row(p, first + i), p->w.scales, depth, 1 / unit, y);
      }
      y[UNIT] = unit * normalize_row(y, depth, squares[i] * share);
    }
  }
}

/* sum + a * b. Left to itself, GCC moves the sums from register to register, and some of them to the stack. */
INLINE vf multiply_add(vf sum, vf a, vf b) {
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

/* sum + (x0 + w1) * (x1 + w0). The widest tile needs every register, so the two for the terms are named. */
INLINE vf multiply_sums(vf sum, vf x0, vf x1, vf w0, vf w1) {
  __asm__ volatile("vaddps %1, %4, %%zmm30; vaddps %2, %3, %%zmm31; vfmadd231ps %%zmm30, %%zmm31, %0"
                   : "+v"(sum) : "v"(x0), "v"(x1), "v"(w0), "v"(w1) : "xmm30", "xmm31");
  return sum;
}

INLINE void load_weights(vf *weights, const float *w, int vectors) {
  UNROLL for (int n = 0; n < vectors; n++) weights[n] = vload(w + n * LANES);
}

INLINE void add_single(vf total[][PANEL_VECTORS], const float *const *a, isize k, const float *w, int rows,
                       int vectors) {
  vf weights[PANEL_VECTORS];
  load_weights(weights, w, vectors);
  UNROLL for (int m = 0; m < rows; m++) {
    const vf x = vsplat(a[m][k]);
    UNROLL for (int n = 0; n < vectors; n++) total[m][n] = multiply_add(total[m][n], x, weights[n]);
  }
}

INLINE void add_pair(vf total[][PANEL_VECTORS], const float *const *a, isize k, const float *w, int rows, int vectors) {
  vf w0[PANEL_VECTORS], w1[PANEL_VECTORS];
  load_weights(w0, w, vectors);
  load_weights(w1, w + vectors * LANES, vectors);
  UNROLL for (int m = 0; m < rows; m++) {
    const vf x0 = vsplat(a[m][k]), x1 = vsplat(a[m][k + 1]);
    UNROLL for (int n = 0; n < vectors; n++) total[m][n] = multiply_sums(total[m][n], x0, x1, w0[n], w1[n]);
  }
}

INLINE void accumulate(vf sum[][PANEL_VECTORS], const block *b, const float *const *a, prefetcher ahead, int rows,
                       int vectors) {
  const float *units = b->column_scales, *corrections = units + vectors * LANES, *w = b->w;
  vf total[MAX_ROWS][PANEL_VECTORS];
  UNROLL for (int m = 0; m < rows; m++)
    UNROLL for (int n = 0; n < vectors; n++)
      total[m][n] = b->done ? vsplat(0) : vload(corrections + n * LANES) + a[m][CORRECTION];
  const isize depth = b->depth;
  /* The loop has few slots to spare, so one prefetch does for a group if that misses no line. */
  const bool hurried = GROUP * ahead.step > CACHE_LINE;
  if (!hurried) ahead.step *= GROUP;
  isize k = 0;
  for (; k + GROUP <= depth; k += GROUP, w += GROUP * vectors * LANES) {
    prefetch_next(&ahead, vectors);
    if (hurried) prefetch_next(&ahead, vectors), prefetch_next(&ahead, vectors);
    add_single(total, a, k, w, rows, vectors);
    add_pair(total, a, k + 1, w + vectors * LANES, rows, vectors);
  }
#pragma GCC unroll 1 /* or GCC spoils the registers of the loop above */
  for (; k < depth; k++, w += vectors * LANES) add_single(total, a, k, w, rows, vectors);
  UNROLL for (int m = 0; m < rows; m++)
    UNROLL for (int n = 0; n < vectors; n++) sum[m][n] += total[m][n] * vload(units + n * LANES) * a[m][UNIT - b->done];
}

void multiply_pairs(const product *p, isize column) {
  const float *column_scales = p->w.scales + round_up(p->w.depth, LANES) + 2 * column;
  multiply_panel(p, column, p->w.data + column * p->w.depth, p->w.depth, column_scales);
}
#endif
