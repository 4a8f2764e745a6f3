/* How the int8 kernels turn sums into results. A tile is `rows` rows of `vectors` vectors, both known when compiled. */
#pragma once

#include "bytes.h"

#define MAX_TILE 24

/* Results are clipped. Unless they are to be `floats`, they count steps: they are rounded, and `zero` is added. */
RECORD(rounding, float low, high; isize zero, floats;);

/* Per channel: a sum begins at `start`, which takes away the input's zero point, and its result is
   sum * scale + offset. Each may be read up to a vector beyond its end. */
RECORD(scaling, const int32_t *start; const float *scale, *offset;);

/* (a - a_zero) * a_scale + (b - b_zero) * b_scale, for the integers a and b. `offset` is that where both are 0. */
RECORD(mixture, isize a_zero, b_zero; float a_scale, b_scale, offset;);

INLINE grid grid_for(const rounding *r) { return r->floats ? (grid){0} : grid_of(r->low, r->high, r->zero); }

INLINE vf vmix(const mixture *m, vf a, vf b) { return a * m->a_scale + (b * m->b_scale + m->offset); }

INLINE void start_tile(vi *sum, const scaling *s, isize channel, int rows, int vectors) {
  UNROLL for (int i = 0; i < rows * vectors; i++) sum[i] = vload_quads(s->start + channel + i % vectors * LANES);
}

INLINE void scale_tile(vf *x, const vi *sum, const scaling *s, isize channel, int rows, int vectors) {
  UNROLL for (int i = 0; i < rows * vectors; i++) {
    const isize c = channel + i % vectors * LANES;
    x[i] = vfloat(sum[i]) * vload(s->scale + c) + vload(s->offset + c);
  }
}

/* Short rows are narrowed several at a time. */
INLINE void store_bytes(const vf *x, const grid *g, byte *y, isize stride, isize columns, int rows, int vectors) {
  const int together = 4 / vectors;
  UNROLL for (int m = 0; m < rows; m += together) {
    vf four[4];
    UNROLL for (int i = 0; i < 4; i++) four[i] = x[m * vectors + i % (imin(together, rows - m) * vectors)];
    const vb bytes = vnarrow(four, g);
    UNROLL for (int i = 0; i < together; i++)
      if (m + i < rows) {
        vstore_piece(y, bytes, i, vectors * LANES, columns);
        STEP(y, stride);
      }
  }
}

INLINE void store_row_of_floats(const vf *x, const rounding *r, float *y, isize columns, int vectors) {
  for (int n = 0; n < vectors && n * LANES < columns; n++)
    vstore_n(y + n * LANES, vclip(x[n], vsplat(r->low), vsplat(r->high)), columns - n * LANES);
}

/* Few layers end in floats, so all shapes of tile share one loop. */
static __attribute__((noinline, unused)) void store_rows_of_floats(const vf *x, rounding r, float *y, isize stride,
                                                                   isize rows, isize columns, int vectors) {
  for (isize m = 0; m < rows; m++) store_row_of_floats(x + m * vectors, &r, y + m * stride, columns, vectors);
}

INLINE void store_floats(const vf *x, const rounding *r, float *y, isize stride, isize columns, int rows, int vectors) {
  vf spilled[MAX_TILE];
  UNROLL for (int i = 0; i < rows * vectors; i++) spilled[i] = x[i];
  store_rows_of_floats(spilled, *r, y, stride, rows, columns, vectors);
}

/* The first `n` of BYTES results, at element `offset` of `y`. */
INLINE void store_strip(const vf x[4], const rounding *r, const grid *g, void *y, isize offset, isize n) {
  if (r->floats) store_row_of_floats(x, r, (float *)y + offset, n, 4);
  else vstore_bytes((byte *)y + offset, vnarrow(x, g), n);
}

/* The first `n` of BYTES bytes, as integers. */
INLINE void load_strip(vi x[4], const byte *p, isize n) {
  UNROLL for (int i = 0; i < 4; i++) x[i] = i * LANES < n ? vwiden(p + i * LANES, n - i * LANES) : (vi){0};
}

/* Runs `statement` with `n` as what is left of `count` at each `at`. In all but the last, `n` is a constant. */
#define EACH_STRIP(count, statement)                   \
  do {                                                 \
    isize at = 0;                                      \
    for (; at + BYTES <= (count); at += BYTES) {       \
      const isize n = BYTES;                           \
      statement;                                       \
    }                                                  \
    const isize n = (count) - at;                      \
    if (n > 0) statement;                              \
  } while (0)
