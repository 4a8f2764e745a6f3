/* Convolutions and dense layers as one product of bytes.

   A row is an output pixel. Its depth is a list of quads, each at an offset from the pixel's place in `x`, which
   already holds any padding. A quad may overhang what the layer reads, where its weights are zero. The weights of a
   group are panels of `panel` columns, each stored as [depth][width] quads, as `matrix` in float/gemm.h describes.

   For a set without a dot product, inputs and weights come widened, and a quad is two numbers of 16 bits.
   For one with a product of matrices, quads come in adjacent twos, or octets. Of the two rows that hold a vector's
   columns, the first has the octets of the first half of them, and the second those of the rest. */
#include "../loops.h"
#include "results.h"

#define PANEL_VECTORS (REGISTERS / 8)
#define TILE_ROWS(vectors) ((vectors) == 1 ? 8 : 6)

/* With a `residual`, a result is rounded as `first` says, and its steps are mixed with the residual's byte. That may
   be the output itself.
   An item is one panel of one block of rows of one group, in that order from the innermost. With `panels_first` the
   first two change places. If `streamed`, each panel is prefetched while the one before is in use. */
KERNEL(int8_convolve,
  const byte *x; const isize *depth_offsets; nest pixels; isize x_pixel_strides[MAX_RANK], x_group_stride;
  const int32_t *w; isize depth, columns, panel, streamed; scaling scales;
  const byte *residual; isize residual_stride; rounding first; mixture mix;
  void *y; isize y_stride; rounding last; isize rows, row_blocks, panels_first;
);

/* One panel of one block. */
typedef struct {
  const int8_convolve_arguments *p;
  const byte *x;
  const isize *row_offsets;
  const int32_t *w;
  isize first_row, channel, columns;
  uintptr_t ahead; /* the next address to prefetch */
  isize ahead_step;
  grid bounds;
} block;

INLINE void add_residual(vf *x, const block *b, isize row, int rows, int vectors) {
  const int8_convolve_arguments *p = b->p;
  const isize stride = p->residual_stride, last = b->columns - (vectors - 1) * LANES;
  const byte *residual = p->residual + row * stride + b->channel;
  UNROLL for (int m = 0; m < rows; m++) {
    UNROLL for (int n = 0; n < vectors; n++) {
      const vf steps = (vclip(x[m * vectors + n], vsplat(p->first.low), vsplat(p->first.high)) + ROUNDER) - ROUNDER;
      x[m * vectors + n] = vmix(&p->mix, steps, vfloat(vwiden(residual + n * LANES, n == vectors - 1 ? last : LANES)));
    }
    STEP(residual, stride);
  }
}

INLINE void finish_tile(const block *b, const vi *sum, isize row, int rows, int vectors) {
  const int8_convolve_arguments *p = b->p;
  const isize offset = row * p->y_stride + b->channel;
  vf x[MAX_TILE];
  scale_tile(x, sum, &p->scales, b->channel, rows, vectors);
  if (p->last.floats) {
    store_floats(x, &p->last, (float *)p->y + offset, p->y_stride, b->columns, rows, vectors);
    return;
  }
  if (p->residual) add_residual(x, b, row, rows, vectors);
  const grid bounds = b->bounds;
  store_bytes(x, &bounds, (byte *)p->y + offset, p->y_stride, b->columns, rows, vectors);
}

#if defined(VECTOR_MATRIX)
/* A last row without a partner is taken twice. */
INLINE void accumulate(vi *sum, block *b, const byte *const *x, int rows, int vectors) {
  const int8_convolve_arguments *p = b->p;
  const int pairs = (rows + 1) / 2;
  vi squares[MAX_TILE];
  UNROLL for (int i = 0; i < 2 * pairs * vectors; i++) squares[i] = (vi){0};
  const int32_t *w = b->w;
  const isize *k = p->depth_offsets, *end = k + p->depth;
  const isize ahead_step = b->ahead_step;
  uintptr_t ahead = b->ahead;
  do {
    vb inputs[4];
    UNROLL for (int m = 0; m < pairs; m++) inputs[m] = vload_octets(x[2 * m] + *k, x[imin(2 * m + 1, rows - 1)] + *k);
    UNROLL for (int n = 0; n < 2 * vectors; n++) {
      if (n % vectors == 0) __builtin_prefetch((const void *)ahead, 0, 2), ahead += ahead_step;
      const vi weights = vload_quads(w + n * LANES);
      UNROLL for (int m = 0; m < pairs; m++)
        squares[2 * m * vectors + n] = vmultiply_octets(squares[2 * m * vectors + n], inputs[m], weights);
    }
    w += 2 * vectors * LANES;
  } while ((k += 2) < end);
  b->ahead = ahead;
  start_tile(sum, &p->scales, b->channel, rows, vectors);
  UNROLL for (int m = 0; m < rows; m++)
    UNROLL for (int n = 0; n < vectors; n++) {
      const vi *left = squares + m / 2 * 2 * vectors + n;
      sum[m * vectors + n] += vjoin_row(left[0], left[vectors], m % 2);
    }
}

#else
INLINE void accumulate(vi *sum, block *b, const byte *const *x, int rows, int vectors) {
  const int8_convolve_arguments *p = b->p;
  start_tile(sum, &p->scales, b->channel, rows, vectors);
  const int32_t *w = b->w;
  const isize *k = p->depth_offsets, *end = k + p->depth;
  const isize ahead_step = b->ahead_step;
  uintptr_t ahead = b->ahead;
  do {
    __builtin_prefetch((const void *)ahead, 0, 2);
    vi weights[PANEL_VECTORS];
    UNROLL for (int n = 0; n < vectors; n++) weights[n] = vload_quads(w + n * LANES);
    UNROLL for (int m = 0; m < rows; m++) {
      const vi inputs = vsplat_quad(x[m] + *k);
      UNROLL for (int n = 0; n < vectors; n++) sum[m * vectors + n] = vdot(sum[m * vectors + n], inputs, weights[n]);
    }
    w += vectors * LANES;
    ahead += ahead_step;
  } while (++k < end);
  b->ahead = ahead;
}
#endif

INLINE void tile(block *b, isize row, int rows, int vectors) {
  const byte *x[8];
  UNROLL for (int m = 0; m < rows; m++) x[m] = b->x + b->row_offsets[row + m];
  vi sum[MAX_TILE];
  accumulate(sum, b, x, rows, vectors);
  finish_tile(b, sum, b->first_row + row, rows, vectors);
}

/* Whole tiles, and then pairs of rows. */
INLINE void tiles(block *b, isize rows, int vectors) {
  isize row = 0;
  for (; row + TILE_ROWS(vectors) <= rows; row += TILE_ROWS(vectors)) tile(b, row, TILE_ROWS(vectors), vectors);
  for (; row + 2 <= rows; row += 2) tile(b, row, 2, vectors);
  if (row < rows) tile(b, row, 1, vectors);
}

#define DEFINE_TILES(vectors)                                 \
  static void tiles_##vectors(block *b, isize rows) {         \
    if (vectors <= PANEL_VECTORS) tiles(b, rows, vectors);    \
  }
DEFINE_TILES(1)
DEFINE_TILES(2)
DEFINE_TILES(3)
DEFINE_TILES(4)
static void (*const tile_functions[])(block *, isize) = {tiles_1, tiles_2, tiles_3, tiles_4};

/* Blocks start at multiples of this, so that only the last has rows left over. */
#define ROW_UNIT 24

static isize block_start(const int8_convolve_arguments *p, isize index) {
  return imin(p->rows, ceil_div(p->rows, ROW_UNIT) * index / p->row_blocks * ROW_UNIT);
}

/* Scratch: an `isize` for each row of a block. `memo` is the block that it lists. */
static void int8_convolve(const int8_convolve_arguments *p, isize begin, isize end, worker *self) {
  const isize panels = ceil_div(p->columns, p->panel), per_group = panels * p->row_blocks;
  block b = {.p = p, .row_offsets = self->scratch, .bounds = grid_for(&p->last)};
  for (isize item = begin; item < end; item++) {
    const isize group = item / per_group, part = item % per_group;
    const isize index = p->panels_first ? part % p->row_blocks : part / panels;
    const isize column = (p->panels_first ? part / p->row_blocks : part % panels) * p->panel;
    b.first_row = block_start(p, index);
    const isize rows = block_start(p, index + 1) - b.first_row;
    if (self->memo != index) list_offsets(&p->pixels, p->x_pixel_strides, b.first_row, rows, self->scratch);
    self->memo = index;

    b.x = p->x + group * p->x_group_stride;
    b.w = p->w + (group * round_up(p->columns, LANES) + column) * p->depth;
    b.channel = group * p->columns + column;
    b.columns = imin(p->panel, p->columns - column);
    const isize vectors = ceil_div(b.columns, LANES);
    const bool fetch = p->streamed || item - begin < panels;
    b.ahead = (uintptr_t)(b.w + fetch * vectors * LANES * p->depth);
    b.ahead_step = fetch * imin(CACHE_LINE, ceil_div(vectors * BYTES, ceil_div(rows, TILE_ROWS(vectors))));
    tile_functions[vectors - 1](&b, rows);
  }
}

/* An item is a byte. The compiler makes vectors of this. */
KERNEL(int8_widen, const byte *x; int16_t *y;);

static void int8_widen(const int8_widen_arguments *p, isize begin, isize end, worker *self) {
  const byte *restrict x = p->x;
  int16_t *restrict y = p->y;
  for (isize i = begin; i < end; i++) y[i] = x[i];
}
