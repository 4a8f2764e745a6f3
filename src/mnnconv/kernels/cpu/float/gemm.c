#include "../half/product.h"
#include "paired.h"
#include "tiles.h"

INLINE void step(vf sum[][PANEL_VECTORS], const float *const *a, isize k, const float *w, int rows, int vectors) {
  vf weights[PANEL_VECTORS];
  UNROLL for (int n = 0; n < vectors; n++) weights[n] = vload(w + n * LANES);
  UNROLL for (int m = 0; m < rows; m++) {
    const vf x = vsplat(a[m][k]);
    UNROLL for (int n = 0; n < vectors; n++) sum[m][n] += x * weights[n];
  }
}

INLINE void accumulate(vf sum[][PANEL_VECTORS], const block *b, const float *const *a, prefetcher ahead, int rows,
                       int vectors) {
  const float *w = b->w;
  const int32_t *offsets = b->depth_offsets;
  const isize depth = b->depth;
  if (offsets)
    for (const int32_t *k = offsets; k < offsets + depth; k++, w += vectors * LANES) {
      prefetch_next(&ahead, vectors);
      step(sum, a, *k, w, rows, vectors);
    }
  else
    for (isize k = 0; k < depth; k++, w += vectors * LANES) {
      prefetch_next(&ahead, vectors);
      step(sum, a, k, w, rows, vectors);
    }
}

INLINE void multiply_panels(const product *p, isize first, isize end) {
  for (isize column = first; column < end; column += p->w.panel) {
    if (IS_HALF(&p->w)) multiply_halves(p, column);
    else if (IS_PAIRED(&p->w)) multiply_pairs(p, column);
    else multiply_panel(p, column, p->w.data + column * p->w.depth, p->w.depth, NULL);
    const epilogue post = epilogue_from(&p->post, column, column);
    activate(&post, p->y + column, p->y_stride, p->rows, imin(p->w.panel, p->w.columns - column));
  }
}

void multiply_columns(const product *p, isize first, isize end) {
  product staged;
  if (IS_HALF(&p->w) || IS_PAIRED(&p->w)) {
    staged = *p;
    staged.a = staged_row(p, 0);
    staged.a_stride = staged_pitch(&p->w);
    staged.row_offsets = NULL;
    staged.depth_offsets = NULL;
    if (IS_HALF(&p->w) && !p->already_staged) narrow_rows(p);
    if (IS_PAIRED(&p->w) && !p->already_staged) scale_rows(p);
    p = &staged;
  }
  multiply_panels(p, first, end);
}
