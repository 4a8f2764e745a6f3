/* Pooling and resizing of images whose channels are adjacent. For both, an item is a line of output. */
#include "../vector.h"
#include "../window.h"

#define STRIP 4

/* A maximum if `down_counts` is NULL. Otherwise an average, over down_counts[line] * across_counts[column] cells. */
KERNEL(pool,
  const float *x; spacing x_spacing; float *y; spacing y_spacing; isize channels;
  window down, across; const float *down_counts, *across_counts;
);

/* `vectors` vectors of channels of one pixel, the last with `n` lanes. */
INLINE void pool_strip(const float *x, cells in, float *y, int vectors, isize n, bool average, float factor) {
  vf total[STRIP];
  UNROLL for (int v = 0; v < vectors; v++) total[v] = vsplat(average ? 0 : -INFINITY);
  for (isize i = 0; i < in.lines; i++)
    for (isize j = 0; j < in.columns; j++)
      UNROLL for (int v = 0; v < vectors; v++) {
        const vf cell = vload_n(x + i * in.line_stride + j * in.column_stride + v * LANES, n);
        total[v] = average ? total[v] + cell : vmax(total[v], cell);
      }
  UNROLL for (int v = 0; v < vectors; v++) vstore_n(y + v * LANES, average ? total[v] * factor : total[v], n);
}

INLINE void pool_pixel(const float *x, cells in, float *y, isize channels, bool average, float factor) {
  isize c = 0;
  for (; c + STRIP * LANES <= channels; c += STRIP * LANES) pool_strip(x + c, in, y + c, STRIP, LANES, average, factor);
  for (; c + LANES <= channels; c += LANES) pool_strip(x + c, in, y + c, 1, LANES, average, factor);
  if (c < channels) pool_strip(x + c, in, y + c, 1, channels - c, average, factor);
}

/* The commonest window, of 2x2 cells, gets code without loops. */
INLINE void pool_line(const pool_arguments *given, isize image, isize line, bool average) {
  const pool_arguments copy = *given, *p = &copy; /* which no store can alias */
  float *y = p->y + image * p->y_spacing.image + line * p->y_spacing.line;
  for (isize column = 0; column < p->across.output; column++, y += p->y_spacing.pixel) {
    const cells in = cells_under(&p->down, &p->across, &p->x_spacing, line, column);
    const float *x = p->x + image * p->x_spacing.image + in.start;
    const float factor = average ? 1.0f / (p->down_counts[line] * p->across_counts[column]) : 1;
    if (in.lines == 2 && in.columns == 2)
      pool_pixel(x, (cells){0, 2, 2, in.line_stride, in.column_stride}, y, p->channels, average, factor);
    else pool_pixel(x, in, y, p->channels, average, factor);
  }
}

static void pool(const pool_arguments *p, isize begin, isize end, worker *self) {
  for (isize item = begin; item < end; item++) {
    if (p->down_counts) pool_line(p, item / p->down.output, item % p->down.output, true);
    else pool_line(p, item / p->down.output, item % p->down.output, false);
  }
}

/* Along each axis an output is a weighted sum of `taps` cells. The tables are [outputs][taps]. */
KERNEL(resize,
  const float *x; spacing x_spacing; float *y; spacing y_spacing;
  isize channels, lines, columns, down_taps, across_taps;
  const int32_t *down_cells, *across_cells; const float *down_weights, *across_weights;
);

INLINE void resize_line(const resize_arguments *p, isize image, isize line, isize down_taps, isize across_taps) {
  const spacing from = p->x_spacing;
  const isize channels = p->channels;
  const float *x = p->x + image * from.image;
  float *y = p->y + image * p->y_spacing.image + line * p->y_spacing.line;
  for (isize column = 0; column < p->columns; column++, y += p->y_spacing.pixel) {
    const float *cell[4 * 4];
    float weight[4 * 4];
    for (isize i = 0; i < down_taps; i++)
      for (isize j = 0; j < across_taps; j++) {
        const isize down = line * down_taps + i, across = column * across_taps + j;
        cell[i * across_taps + j] = x + p->down_cells[down] * from.line + p->across_cells[across] * from.pixel;
        weight[i * across_taps + j] = p->down_weights[down] * p->across_weights[across];
      }
    for (isize c = 0; c < channels; c += LANES) {
      vf sum = vload_n(cell[0] + c, channels - c) * weight[0];
      for (isize t = 1; t < down_taps * across_taps; t++) sum += vload_n(cell[t] + c, channels - c) * weight[t];
      vstore_n(y + c, sum, channels - c);
    }
  }
}

static void resize(const resize_arguments *p, isize begin, isize end, worker *self) {
  for (isize item = begin; item < end; item++) {
    const isize image = item / p->lines, line = item % p->lines;
    if (p->down_taps == 1 && p->across_taps == 1) resize_line(p, image, line, 1, 1);
    else if (p->down_taps == 2 && p->across_taps == 2) resize_line(p, image, line, 2, 2);
    else resize_line(p, image, line, p->down_taps, p->across_taps);
  }
}
