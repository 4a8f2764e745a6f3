/* What `half/narrow.c` does at load, for weights that another processor is to multiply. It needs no instructions for
   halves, and gives the same bits. */
#include "gemm.h"

/* Converts `w`, and any like matrices of floats after it, to halves at `y`, whose padding stays as it is. `padded` is
   the columns in whole vectors of that processor. An item is one panel of one matrix. */
KERNEL(narrow_foreign, matrix w; isize padded, float16; float *y;);

INLINE uint32_t bits_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

/* bits / 2^shift, rounded to the nearest even. */
INLINE uint32_t shift_rounding(uint32_t bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

/* Denormal numbers become zeros, and a NaN is truncated and made quiet. */
static uint16_t to_bfloat16(float x) {
  const uint32_t bits = bits_of(x), size = bits & INT32_MAX;
  if (size > 0x7f800000) return (uint16_t)(bits >> 16 | 0x40);
  return (uint16_t)(size < 0x800000 ? (bits ^ size) >> 16 : shift_rounding(bits, 16));
}

/* For an `x` that is within the range of float16, or is not finite. */
static uint16_t to_float16(float x) {
  enum { REBIAS = 127 - 15 };
  const uint32_t bits = bits_of(x), sign = bits >> 16 & 0x8000, fraction = bits & 0x7fffff;
  const int exponent = (int)(bits >> 23 & 255) - REBIAS;
  if (exponent == 255 - REBIAS) return (uint16_t)(sign | 0x7c00 | (fraction ? 0x200 | fraction >> 13 : 0));
  if (exponent > 0) return (uint16_t)(sign | shift_rounding((uint32_t)exponent << 23 | fraction, 13));
  return (uint16_t)(sign | shift_rounding(0x800000 | fraction, (int)imin(14 - exponent, 25)));
}

/* The power of two that brings a column's largest finite number into [8, 16). */
static float column_unit(const float *x, isize depth, isize width) {
  isize exponent = 4;
  for (isize k = 0; k < depth; k++)
    if (isfinite(x[k * width])) exponent = imax(exponent, bits_of(x[k * width]) >> 23 & 255);
  return ldexpf(1, (int)exponent - 3 - 127);
}

/* In float16, each eight columns have their upper row and then their lower. All other columns are pairs. */
static void narrow_column(const float *x, float *y, isize depth, isize width, isize column, bool float16) {
  const float unit = y[column] = float16 ? column_unit(x + column, depth, width) : 1;
  const bool in_eights = float16 && column < width - width % 8;
  const isize upper = in_eights ? 2 * column - column % 8 : 2 * column, to_lower = in_eights ? 8 : 1;
  for (isize k = 0; k < depth; k++) {
    const float number = x[k * width + column];
    const uint16_t half = float16 ? to_float16(number * (1 / unit)) : to_bfloat16(number);
    memcpy((char *)(y + (1 + k / 2) * width) + (upper + k % 2 * to_lower) * sizeof half, &half, sizeof half);
  }
}

static void narrow_foreign(const narrow_foreign_arguments *p, isize begin, isize end, worker *self) {
  const matrix *w = &p->w;
  const isize panels = ceil_div(w->columns, w->panel);
  for (isize item = begin; item < end; item++) {
    const isize first = item % panels * w->panel, before = item / panels * p->padded + first;
    const isize width = imin(w->panel, p->padded - first);
    for (isize column = 0; column < imin(width, w->columns - first); column++)
      narrow_column(w->data + before * w->depth, p->y + before * half_height(w->depth), w->depth, width, column,
                    p->float16);
  }
}
