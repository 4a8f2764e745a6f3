/* The matrix product under convolutions, dense layers, attention and recurrence. */
#pragma once

#include "epilogue.h"

/* The register tile: up to PANEL_VECTORS vectors wide, and as tall as leaves registers for one step's operands. */
#define PANEL_VECTORS (REGISTERS / 8)
#define PANEL (PANEL_VECTORS * LANES)
#define LINE_FLOATS (CACHE_LINE / 4)

/* A [depth][columns] matrix, cut into panels of `panel` columns that are each stored as [depth][width]. `panel` is a
   multiple of LANES, at most PANEL; the last panel's width is its columns rounded up to LANES.
   It is read `depth_block` rows at a time. If `streamed`, each block is prefetched while the one before is in use.
   If `half`, a panel is a row of its columns' units and then rows of pairs, as `half/halves.h` arranges them.
   With `scales` it is multiplied by `paired.h`, and `depth_block` is whole groups. The scales are the factors of the
   features, in whole vectors, and then for each panel its columns' units and its columns' corrections. */
RECORD(matrix, const float *data, *scales; isize depth, columns, panel, depth_block, streamed, half;);

INLINE isize half_height(isize depth) { return 1 + ceil_div(depth, 2); }

/* The floats that a column takes. */
INLINE isize panel_height(const matrix *w) { return w->half ? half_height(w->depth) : w->depth; }

/* The start is an integer, as a region may run past the data that it is in. */
typedef struct {
  uintptr_t start;
  isize bytes;
} region;

#define UPCOMING 2

/* `start` and `size` are shares of the whole. */
INLINE region part_of(region whole, float start, float size) {
  return (region){whole.start + (isize)(start * (float)whole.bytes), (isize)(size * (float)whole.bytes)};
}

INLINE region rows_at(const float *start, isize rows, isize stride) {
  return (region){(uintptr_t)start, rows * imax(0, stride) * (isize)sizeof(float)};
}

/* As many rows again, after `rows` rows at `start`. */
INLINE region rows_after(const float *start, isize rows, isize stride) {
  const region these = rows_at(start, rows, stride);
  return (region){these.start + these.bytes, these.bytes};
}

/* y = post(start + a * w), where `start` may be NULL or `y` itself.
   Element [m][k] of `a` is at the sum of a row offset and a depth offset, which by default are m * a_stride and k.
   Tables of them make it any view of a tensor, the overlapping windows of a convolution included. */
typedef struct {
  isize rows;
  const float *a;
  isize a_stride;
  const isize *row_offsets;
  const int32_t *depth_offsets;
  matrix w;
  float *y;
  isize y_stride;
  const float *start;
  isize start_stride;
  epilogue post;
  region upcoming[UPCOMING]; /* prefetched meanwhile */
  float *staged;             /* `staged_size` floats of room for a copy of `a`, if `w` is in halves or paired */
  bool already_staged;       /* by an earlier product with the same `a` */
} product;

INLINE const float *input_row(const product *p, isize row) {
  return p->a + (p->row_offsets ? p->row_offsets[row] : row * p->a_stride);
}

/* An odd number of cache lines, with room for a vector to overhang a row and for the scales just before the next. */
INLINE isize staged_pitch(const matrix *w) { return ((ceil_div(panel_height(w), LINE_FLOATS) + 1) | 1) * LINE_FLOATS; }
INLINE isize staged_size(isize rows, const matrix *w) { return LINE_FLOATS + rows * staged_pitch(w); }
INLINE float *staged_row(const product *p, isize row) { return p->staged + staged_size(row, &p->w); }

/* Computes columns [first, end), where `first` starts a panel. */
#define multiply_columns SYMBOL(multiply_columns)
void multiply_columns(const product *p, isize first, isize end);

INLINE void multiply(const product *p) { multiply_columns(p, 0, p->w.columns); }

INLINE isize panel_width(const matrix *w, isize first) { return imin(w->panel, round_up(w->columns - first, LANES)); }
