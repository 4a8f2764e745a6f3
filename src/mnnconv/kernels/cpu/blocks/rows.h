/* Rows of activations, rounded to int8 with a scale for each block.

   The rows are in tiles. A tile has, for each block, a `block_summary` of each row, and then the bytes as
   [octet][row][8], so that a product reads it from front to back. An octet has its even places first. */
#pragma once

#include "codes.h"

/* A tile's sums, for two vectors of columns, take what registers the unpacked weights leave. */
#if defined(VECTOR_DOT) && REGISTERS == 32
#define TALL_TILE 12
#else
#define TALL_TILE 4
#endif
#define SHORT_TILE 4

/* 127 over a smaller number could overflow. Such a block is taken as zeros. */
#define LEAST_PEAK 1e-30f

typedef struct {
  float scale;
  float sum;        /* of the rounded numbers, which the weights' offset multiplies */
  int32_t byte_sum; /* of the bytes, which the code of zero multiplies */
} block_summary;

INLINE isize tile_height(isize rows) { return rows >= TALL_TILE ? TALL_TILE : rows >= SHORT_TILE ? SHORT_TILE : 1; }

/* The bytes that a row takes for each block. */
INLINE isize rounded_size(isize block) { return round_up(block, 8) + (isize)sizeof(block_summary); }

/* Rounds `count` floats. Their `length` bytes, zeros from `count` on, go to octets that lie `stride` bytes apart.
   A NaN or an infinity reaches the results through the scale. */
INLINE block_summary round_block(const float *x, isize count, isize length, int8_t *y, isize stride) {
  typedef int8_t octet __attribute__((vector_size(8)));
  vf peaks = vsplat(0);
  for (isize i = 0; i < count; i += LANES) peaks = vmax(peaks, vabs(vload_n(x + i, count - i)));
  const float peak = vfold(vmax, peaks), factor = peak > LEAST_PEAK ? 127 / peak : 0;
  const grid symmetric = grid_of(-127, 127, SIGNED_BYTES ? 0 : 128);
  vi sums = {0};
  for (isize i = 0; i < length; i += BYTES) {
    vf scaled[4];
    UNROLL for (int v = 0; v < 4; v++) {
      const isize left = count - i - v * LANES;
      scaled[v] = left > 0 ? vload_n(x + i + v * LANES, left) * factor : vsplat(0);
    }
    const vb bytes = vnarrow(scaled, &symmetric) ^ (byte)(SIGNED_BYTES ? 0 : 128);
    sums = vdot_quads(sums, (vi)((vb){0} + 1), (vi)bytes);
    octet parts[BYTES / 8];
    memcpy(parts, &bytes, sizeof bytes);
    for (isize k = 0; k < imin(BYTES, length - i) / 8; k++, y += stride) {
      const octet o = parts[k], ordered = {o[0], o[2], o[4], o[6], o[1], o[3], o[5], o[7]};
      memcpy(y, &ordered, sizeof ordered);
    }
  }
  const float total = vfold(vadd, vfloat(sums)), scale = isfinite(peak) ? peak / 127 : NAN;
  return (block_summary){scale, scale * total, (int32_t)total};
}

static void round_rows(const float *x, isize x_stride, isize rows, isize depth, isize block, int8_t *y) {
  const isize length = round_up(block, 8);
  for (isize height; rows; rows -= height, x += height * x_stride) {
    height = tile_height(rows);
    for (isize start = 0; start < depth; start += block, y += height * rounded_size(block)) {
      block_summary *summaries = (block_summary *)y;
      int8_t *bytes = (int8_t *)(summaries + height);
      const isize count = imin(block, depth - start);
      for (isize m = 0; m < height; m++)
        summaries[m] = round_block(x + m * x_stride + start, count, length, bytes + 8 * m, 8 * height);
    }
  }
}
