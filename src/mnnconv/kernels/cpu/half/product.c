#include "product.h"

#include "../float/tiles.h"
#include "halves.h"

/* Adds the products of pairs [first, end). */
INLINE void add_pairs(vf sum[][PANEL_VECTORS], const block *b, const float *const *a, isize first, isize end,
                      prefetcher *ahead, int rows, int vectors) {
  const float *w = b->w + first * vectors * LANES;
  for (isize k = first; k < end; k++, w += vectors * LANES) {
    prefetch_next(ahead, vectors);
    vh weights[PANEL_VECTORS];
    UNROLL for (int n = 0; n < vectors; n++) weights[n] = vload(w + n * LANES);
    UNROLL for (int m = 0; m < rows; m++)
      UNROLL for (int n = 0; n < vectors; n++) sum[m][n] = vdot_pairs(sum[m][n], a[m] + k, weights[n], n, vectors);
  }
}

INLINE void accumulate(vf sum[][PANEL_VECTORS], const block *b, const float *const *a, prefetcher ahead, int rows,
                       int vectors) {
#if SCALED
  vf total[MAX_ROWS][PANEL_VECTORS];
  UNROLL for (int i = 0; i < rows * vectors; i++) total[i / vectors][i % vectors] = vsplat(0);
  for (isize first = 0; first < b->depth; first += MAX_PARTIAL_PAIRS) {
    vh partial[MAX_ROWS][PANEL_VECTORS];
    UNROLL for (int i = 0; i < rows * vectors; i++) partial[i / vectors][i % vectors] = vsplat(0);
    add_pairs(partial, b, a, first, imin(first + MAX_PARTIAL_PAIRS, b->depth), &ahead, rows, vectors);
    UNROLL for (int m = 0; m < rows; m++) add_partial_sums(total[m], partial[m], vectors);
  }
  UNROLL for (int m = 0; m < rows; m++)
    UNROLL for (int n = 0; n < vectors; n++)
      sum[m][n] += total[m][n] * vload(b->column_scales + n * LANES) * a[m][-b->done - 1];
#else
  add_pairs(sum, b, a, 0, b->depth, &ahead, rows, vectors);
#endif
}

void multiply_halves(const product *p, isize column) {
  const float *units = p->w.data + column * panel_height(&p->w);
  multiply_panel(p, column, units + panel_width(&p->w, column), ceil_div(p->w.depth, 2), units);
}
