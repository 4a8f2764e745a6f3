/* What the weights of paired.h go through at load. */
#include "paired.h"

/* Scales the panels of `w`, which lie at `y`, in place, and writes their `scales`. Those start as zeros. It is one item.

   Columns, features and columns again are divided by their mean size. That is right if a weight's size is its
   feature's times its column's, however much those differ. */
KERNEL(balance, matrix w; float *y, *scales;);

/* A NaN or an infinity counts as 0, so that it spoils no other column. */
INLINE vf size_of(vf x) { return vselect(vabs(x) < INFINITY, vabs(x), vsplat(0)); }

/* The power of two at or below `size`, with a normal reciprocal. For a denormal number it is 0. */
INLINE vf power_below(vf size) { return vbelow(vsplat(0x1p126f), (vf)((vi)size & 0x7f800000)); }
INLINE vf reciprocal(vf power) { return vselect(power != 0.0f, 1.0f / power, vsplat(0)); }

/* The units of a panel's columns, if each row is first multiplied by its factor. */
INLINE void find_units(const float *x, isize depth, const float *factors, vf *units, int vectors) {
  vf sums[PANEL_VECTORS] = {0};
  for (isize k = 0; k < depth; k++, x += vectors * LANES)
    UNROLL for (int n = 0; n < vectors; n++) sums[n] += size_of(vload(x + n * LANES) * (factors ? factors[k] : 1));
  UNROLL for (int n = 0; n < vectors; n++) units[n] = power_below(sums[n] / (float)depth);
}

INLINE void add_feature_sizes(const float *x, isize depth, float *features, int vectors) {
  vf factors[PANEL_VECTORS];
  find_units(x, depth, NULL, factors, vectors);
  UNROLL for (int n = 0; n < vectors; n++) factors[n] = reciprocal(factors[n]);
  for (isize k = 0; k < depth; k += LANES) {
    vf sizes[LANES] = {0}, sum = vload(features + k);
    UNROLL for (int i = 0; i < LANES; i++)
      UNROLL for (int n = 0; n < vectors; n++)
        if (k + i < depth) sizes[i] += size_of(vload(x + ((k + i) * vectors + n) * LANES)) * factors[n];
    vtranspose(sizes);
    UNROLL for (int i = 0; i < LANES; i++) sum += sizes[i];
    vstore(features + k, sum);
  }
}

INLINE void scale_panel(float *x, isize depth, const float *row_factors, float *column_scales, int vectors) {
  vf units[PANEL_VECTORS], factors[PANEL_VECTORS], corrections[PANEL_VECTORS] = {0};
  find_units(x, depth, row_factors, units, vectors);
  UNROLL for (int n = 0; n < vectors; n++) factors[n] = reciprocal(units[n]);
  for (isize k = 0; k < depth; k += GROUP)
    UNROLL for (int n = 0; n < vectors; n++) {
      vf w[GROUP] = {0};
      UNROLL for (int i = 0; i < GROUP; i++) {
        float *at = x + ((k + i) * vectors + n) * LANES;
        if (k + i < depth) vstore(at, w[i] = vload(at) * row_factors[k + i] * factors[n]);
      }
      corrections[n] -= w[1] * w[2];
    }
  UNROLL for (int n = 0; n < vectors; n++) {
    vstore(column_scales + n * LANES, units[n]);
    vstore(column_scales + (vectors + n) * LANES, corrections[n]);
  }
}

static void invert(float *powers, isize count) {
  for (isize k = 0; k < count; k += LANES) vstore(powers + k, reciprocal(vload(powers + k)));
}

/* The second feature of every other pair changes its sign. Numbers of one sign then have a small correction. */
static void balance(const balance_arguments *p, isize begin, isize end, worker *self) {
  const matrix *w = &p->w;
  const isize depth = w->depth;
  float *features = p->scales, *column_scales = features + round_up(depth, LANES);
  for (isize column = 0; column < w->columns; column += w->panel)
    UNROLL for (int vectors = 1; vectors <= PANEL_VECTORS; vectors++)
      if (panel_width(w, column) == vectors * LANES) add_feature_sizes(p->y + column * depth, depth, features, vectors);
  for (isize k = 0; k < depth; k += LANES) vstore(features + k, power_below(vload(features + k) / (float)w->columns));
  for (isize k = 2; k < depth; k += 2 * GROUP) features[k] = -features[k];
  invert(features, depth);
  for (isize column = 0; column < w->columns; column += w->panel)
    UNROLL for (int vectors = 1; vectors <= PANEL_VECTORS; vectors++)
      if (panel_width(w, column) == vectors * LANES)
        scale_panel(p->y + column * depth, depth, features, column_scales + 2 * column, vectors);
  invert(features, depth);
}
