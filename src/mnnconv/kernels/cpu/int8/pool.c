/* Pooling of bytes, in images whose channels are adjacent. An item is a line of output. */
#include "../window.h"
#include "results.h"

/* The highest byte if `down_counts` is NULL; every window must then have a cell in the image. Otherwise the result is
   the sum of steps from `x_zero`, times `scale`, over down_counts[line] * across_counts[column]. */
KERNEL(int8_pool,
  const byte *x; spacing x_spacing; void *y; spacing y_spacing; isize channels;
  window down, across; const float *down_counts, *across_counts; isize x_zero; float scale; rounding last;
);

INLINE void highest(const byte *x, cells in, byte *y, isize n) {
  vb best = vload_bytes(x, n);
  for (isize i = 0; i < in.lines; i++)
    for (isize j = 0; j < in.columns; j++)
      best = vhigher(best, vload_bytes(x + i * in.line_stride + j * in.column_stride, n));
  vstore_bytes(y, best, n);
}

INLINE void average(const int8_pool_arguments *p, const byte *x, cells in, float count, isize offset, isize n) {
  const vi start = (vi){0} - (int32_t)(imax(0, in.lines) * imax(0, in.columns) * p->x_zero);
  vi total[4] = {start, start, start, start}, cell[4];
  for (isize i = 0; i < in.lines; i++)
    for (isize j = 0; j < in.columns; j++) {
      load_strip(cell, x + i * in.line_stride + j * in.column_stride, n);
      UNROLL for (int v = 0; v < 4; v++) total[v] += cell[v];
    }
  vf mean[4];
  UNROLL for (int v = 0; v < 4; v++) mean[v] = vfloat(total[v]) * p->scale / count;
  const grid bounds = grid_for(&p->last);
  store_strip(mean, &p->last, &bounds, p->y, offset, n);
}

static void int8_pool(const int8_pool_arguments *p, isize begin, isize end, worker *self) {
  for (isize item = begin; item < end; item++) {
    const isize image = item / p->down.output, line = item % p->down.output;
    isize offset = image * p->y_spacing.image + line * p->y_spacing.line;
    for (isize column = 0; column < p->across.output; column++, offset += p->y_spacing.pixel) {
      const cells in = cells_under(&p->down, &p->across, &p->x_spacing, line, column);
      const byte *x = p->x + image * p->x_spacing.image + in.start;
      const float count = p->down_counts ? p->down_counts[line] * p->across_counts[column] : 0;
      if (p->down_counts) EACH_STRIP(p->channels, average(p, x + at, in, count, offset + at, n));
      else EACH_STRIP(p->channels, highest(x + at, in, (byte *)p->y + offset + at, n));
    }
  }
}
