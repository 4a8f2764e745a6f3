/* One panel of a product, cut into blocks of depth and into register tiles. The file that includes this defines
   `accumulate`, for floats, halves or pairs, and may define a lower TILE_ROWS. */
#pragma once

#include "gemm.h"

#define MAX_ROWS 8
/* A shallower tile is stored before a prefetch of its place could arrive. */
#define MIN_PREFETCH_DEPTH 32
#if !defined(TILE_ROWS)
#define TILE_ROWS(vectors) ((vectors) == PANEL_VECTORS ? 6 : MAX_ROWS)
#endif

typedef struct {
  const float *data;
  isize stride;
} addend;

/* Memory serves two streams a seventh faster than one, so a region is prefetched in two parts side by side. Narrow
   tiles have no time for the second instruction. */
#define PARTS(vectors) ((vectors) > 2 ? 2 : 1)

/* What is left to prefetch of each part of a region, and the size of a part. */
typedef struct {
  uintptr_t next;
  isize left, part;
} stream;

/* One block of one panel: y = clip(bias + a * w + addends). */
typedef struct {
  const float *a;
  isize a_stride;
  const isize *row_offsets;
  const int32_t *depth_offsets;
  const float *w, *column_scales; /* the second is for `accumulate` alone */
  isize done, depth, columns; /* `done` is the depth of the blocks before */
  const float *bias;
  addend addends[2];
  isize addend_count;
  float *y;
  isize y_stride;
  float low, high;
  stream *ahead, *last_ahead;
  isize ahead_step;
} block;

typedef struct {
  uintptr_t next;
  isize step, part;
} prefetcher;

INLINE void prefetch_next(prefetcher *ahead, int vectors) {
  __builtin_prefetch((const void *)ahead->next, 0, 2);
  if (PARTS(vectors) > 1) __builtin_prefetch((const void *)(ahead->next + ahead->part), 0, 2);
  ahead->next += ahead->step;
}

/* sum += the rows at `a` times the block's weights, with a `prefetch_next` for each step of depth.
   `rows` and `vectors` are constants at each call site, so that `sum` stays in registers. */
INLINE void accumulate(vf sum[][PANEL_VECTORS], const block *b, const float *const *a, prefetcher ahead, int rows,
                       int vectors);

INLINE void limit_tile(vf sum[][PANEL_VECTORS], vf limit(vf, vf), float bound, int rows, int vectors) {
  UNROLL for (int m = 0; m < rows; m++)
    UNROLL for (int n = 0; n < vectors; n++) sum[m][n] = limit(vsplat(bound), sum[m][n]);
}

INLINE void store_tile(const block *b, vf sum[][PANEL_VECTORS], isize row, int rows, int vectors, isize last) {
  for (isize i = 0; i < b->addend_count; i++) {
    const isize stride = b->addends[i].stride;
    const float *line = b->addends[i].data + row * stride;
    UNROLL for (int m = 0; m < rows; m++) {
      UNROLL for (int n = 0; n < vectors; n++) sum[m][n] += vload_n(line + n * LANES, n == vectors - 1 ? last : LANES);
      STEP(line, stride);
    }
  }
  if (b->low > -INFINITY) limit_tile(sum, vabove, b->low, rows, vectors);
  if (b->high < INFINITY) limit_tile(sum, vbelow, b->high, rows, vectors);
  const isize stride = b->y_stride;
  float *y = b->y + row * stride;
  UNROLL for (int m = 0; m < rows; m++) {
    UNROLL for (int n = 0; n < vectors; n++) vstore_n(y + n * LANES, sum[m][n], n == vectors - 1 ? last : LANES);
    STEP(y, stride);
  }
}

INLINE void prefetch_rows(const float *line, isize stride, int rows, int vectors) {
  UNROLL for (int m = 0; m < rows; m++) {
    UNROLL for (int n = 0; n < vectors * LANES; n += LINE_FLOATS) __builtin_prefetch(line + n);
    STEP(line, stride);
  }
}

INLINE void tile(block *b, isize row, int rows, int vectors) {
  const isize last = b->columns - (vectors - 1) * LANES;
  vf sum[MAX_ROWS][PANEL_VECTORS];
  UNROLL for (int n = 0; n < vectors; n++) {
    const vf bias = b->bias ? vload_n(b->bias + n * LANES, n == vectors - 1 ? last : LANES) : vsplat(0);
    UNROLL for (int m = 0; m < rows; m++) sum[m][n] = bias;
  }
  if (b->depth >= MIN_PREFETCH_DEPTH) prefetch_rows(b->y + row * b->y_stride, b->y_stride, rows, vectors);
  for (const addend *x = b->addends; x < b->addends + b->addend_count; x++)
    if (x->data != b->y) prefetch_rows(x->data + row * x->stride, x->stride, rows, vectors);
  const float *a[MAX_ROWS], *line = b->a + row * b->a_stride;
  if (b->row_offsets) {
    UNROLL for (int m = 0; m < rows; m++) a[m] = b->a + b->row_offsets[row + m];
  } else {
    UNROLL for (int m = 0; m < rows; m++) {
      a[m] = line;
      STEP(line, b->a_stride);
    }
  }

  if (b->ahead->left <= 0 && b->ahead < b->last_ahead) b->ahead++;
  const prefetcher ahead = {b->ahead->next, b->ahead_step, b->ahead->part};
  b->ahead->next += b->depth * ahead.step;
  b->ahead->left -= b->depth * ahead.step;
  accumulate(sum, b, a, ahead, rows, vectors);
  store_tile(b, sum, row, rows, vectors, last);
}

/* Computes `count` tiles, one below the other, from `row` on. */
typedef void tiles_function(block *b, isize row, isize count);

#define DEFINE_TILES(rows, vectors)                                          \
  static void tiles_##rows##_##vectors(block *b, isize row, isize count) {   \
    if (vectors <= PANEL_VECTORS && rows <= TILE_ROWS(vectors))              \
      for (; count; count--, row += rows) tile(b, row, rows, vectors);       \
  }
#define NAME_TILES(rows, vectors) tiles_##rows##_##vectors,
#define EACH_HEIGHT(F, v) F(1, v) F(2, v) F(3, v) F(4, v) F(5, v) F(6, v) F(7, v) F(8, v)
#define EACH_SHAPE(F) EACH_HEIGHT(F, 1) EACH_HEIGHT(F, 2) EACH_HEIGHT(F, 3) EACH_HEIGHT(F, 4)

EACH_SHAPE(DEFINE_TILES)
static tiles_function *const tile_functions[] = {EACH_SHAPE(NAME_TILES)};

/* Rows are shared evenly among the tiles, since a very short tile cannot keep the multipliers busy. */
static void multiply_block(block *b, isize rows, const region wanted[1 + UPCOMING]) {
  const isize vectors = ceil_div(b->columns, LANES), tiles = ceil_div(rows, TILE_ROWS(vectors));
  const isize height = rows / tiles, taller = rows % tiles;
  stream streams[1 + UPCOMING] = {{(uintptr_t)b->w, 0, 0}};
  isize count = 0, bytes = 0;
  for (const region *r = wanted; r <= wanted + UPCOMING; r++) {
    const isize part = r->bytes / PARTS(vectors);
    if (part > 0) streams[count++] = (stream){r->start, part, part}, bytes += part;
  }
  b->ahead = streams;
  b->last_ahead = streams + imax(0, count - 1);
  b->ahead_step = imin(CACHE_LINE, ceil_div(bytes, tiles * b->depth));
  tiles_function *const *by_height = tile_functions + (vectors - 1) * MAX_ROWS;
  if (taller) by_height[height](b, 0, taller);
  by_height[height - 1](b, taller * (height + 1), tiles - taller);
}

/* The panel at `column` is `depth` rows at `weights`. The first block of them adds the bias, the residual and the
   start; later ones what is already in `y`. The last one clips. */
static void multiply_panel(const product *p, isize column, const float *weights, isize depth,
                           const float *column_scales) {
  const matrix *w = &p->w;
  const isize width = panel_width(w, column);
  const epilogue post = epilogue_from(&p->post, column, column);
  block b = {
    .a = p->a, .a_stride = p->a_stride, .row_offsets = p->row_offsets, .depth_offsets = p->depth_offsets,
    .w = weights, .column_scales = column_scales, .columns = imin(width, w->columns - column),
    .bias = post.bias, .y = p->y + column, .y_stride = p->y_stride, .low = -INFINITY, .high = INFINITY,
  };
  if (post.residual) b.addends[b.addend_count++] = (addend){post.residual, post.residual_stride};
  if (p->start) b.addends[b.addend_count++] = (addend){p->start + column, p->start_stride};
  const float share = 1.0f / (float)(depth * round_up(w->columns, LANES)); /* of the work, for one weight */
  for (;; b.done += b.depth) {
    b.depth = imin(depth - b.done, w->depth_block);
    const bool last = b.done + b.depth == depth;
    if (last) b.low = post.low, b.high = post.high;
    const float *next = b.w + b.depth * width;
    region wanted[1 + UPCOMING] = {{0}};
    if (w->streamed) wanted[0] = (region){(uintptr_t)next, b.depth * width * (isize)sizeof(float)};
    const float before = share * (float)(column * depth + b.done * width), own = share * (float)(b.depth * width);
    for (int i = 0; i < UPCOMING; i++) wanted[1 + i] = part_of(p->upcoming[i], before, own);
    multiply_block(&b, p->rows, wanted);
    if (last) break;
    if (b.depth_offsets) b.depth_offsets += b.depth;
    else b.a += b.depth;
    b.w = next;
    b.bias = NULL;
    b.addends[0] = (addend){b.y, b.y_stride};
    b.addend_count = 1;
  }
}
