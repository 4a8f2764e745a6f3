/* Reductions of the middle axis of a dense [outer][count][inner] tensor. */
#include "../vector.h"
#include "operations.h"

/* Partial results restart after this many steps, which keeps the rounding error of long sums small. */
#define RUN 128
#define STRIP 4

/* The result is multiplied by `scale`. An item is a strip of STRIP vectors of `inner`, or a row if `inner` is 1. */
KERNEL(reduce, reduction kind; float scale; const float *x; float *y; isize count, inner;);

typedef vf combiner(vf, vf);

/* Combines `count` vectors `stride` apart, for each of the vectors that `width` elements fill. */
INLINE void accumulate(vf total[STRIP], const float *x, isize count, isize stride, isize width, combiner combine, vf neutral) {
  UNROLL for (int v = 0; v < STRIP; v++) total[v] = neutral;
  for (isize first = 0; first < count; first += RUN) {
    vf part[STRIP];
    UNROLL for (int v = 0; v < STRIP; v++) part[v] = neutral;
    for (isize i = first; i < imin(count, first + RUN); i++)
      UNROLL for (int v = 0; v < STRIP; v++)
        if (v * LANES < width) part[v] = combine(part[v], vload_n(x + i * stride + v * LANES, width - v * LANES));
    UNROLL for (int v = 0; v < STRIP; v++) total[v] = combine(total[v], part[v]);
  }
}

INLINE float reduce_row(const float *x, isize count, combiner combine, vf neutral) {
  vf total[STRIP];
  accumulate(total, x, count / (STRIP * LANES), STRIP * LANES, STRIP * LANES, combine, neutral);
  for (isize i = count - count % (STRIP * LANES); i < count; i += LANES)
    total[0] = combine(total[0], vkeep(vload_n(x + i, count - i), count - i, neutral));
  return vfold(combine, combine(combine(total[0], total[1]), combine(total[2], total[3])));
}

INLINE void reduce_with(const reduce_arguments *p, isize begin, isize end, combiner combine, float neutral) {
  const isize strips = ceil_div(p->inner, STRIP * LANES);
  for (isize item = begin; item < end; item++) {
    if (p->inner == 1) {
      p->y[item] = p->scale * reduce_row(p->x + item * p->count, p->count, combine, vsplat(neutral));
      continue;
    }
    const isize outer = item / strips, first = item % strips * STRIP * LANES, width = p->inner - first;
    vf total[STRIP];
    accumulate(total, p->x + outer * p->count * p->inner + first, p->count, p->inner, width, combine, vsplat(neutral));
    UNROLL for (int v = 0; v < STRIP; v++)
      if (v * LANES < width) vstore_n(p->y + outer * p->inner + first + v * LANES, p->scale * total[v], width - v * LANES);
  }
}

static void reduce(const reduce_arguments *p, isize begin, isize end, worker *self) {
  if (p->kind == SUM) reduce_with(p, begin, end, vadd, 0);
  else if (p->kind == PRODUCT) reduce_with(p, begin, end, vmul, 1);
  else if (p->kind == HIGHEST) reduce_with(p, begin, end, vmax, -INFINITY);
  else reduce_with(p, begin, end, vmin, INFINITY);
}

/* The position of the first extreme, HIGHEST or LOWEST; a NaN counts as one. An item is an output. */
KERNEL(find_extreme, reduction kind; const float *x; int32_t *y; isize count, inner;);

static void find_extreme(const find_extreme_arguments *p, isize begin, isize end, worker *self) {
  const float sign = p->kind == HIGHEST ? 1 : -1;
  for (isize item = begin; item < end; item++) {
    const float *x = p->x + item / p->inner * p->count * p->inner + item % p->inner;
    float best = sign * x[0];
    isize found = 0;
    for (isize i = 1; i < p->count && best == best; i++)
      if (!(sign * x[i * p->inner] <= best)) best = sign * x[i * p->inner], found = i;
    p->y[item] = (int32_t)found;
  }
}
