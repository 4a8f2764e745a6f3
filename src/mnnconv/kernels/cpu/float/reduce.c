/* Reductions of the middle axis of a dense [outer][count][inner] tensor. */
#include "../vector.h"
#include "operations.h"

/* Partial results restart after this many steps, which keeps the rounding error of long sums small. */
#define RUN 128
#define STRIP 4

/* `average` divides the result by `count`. With `centre`, which is laid out like `y`, it is a SUM of (x - centre)^2.
   An item is a strip of STRIP vectors of `inner`, or a row if `inner` is 1. */
KERNEL(reduce, reduction kind; const float *x, *centre; float *y; isize count, inner, average;);

INLINE float scale_of(const reduce_arguments *p) { return p->average ? 1.0f / (float)p->count : 1.0f; }

typedef vf combiner(vf, vf);

/* What is known when a variant is compiled. */
typedef struct {
  combiner *combine;
  float neutral;
  bool centred;
} variant;

INLINE vf term(vf x, vf centre, variant how) { return how.centred ? (x - centre) * (x - centre) : x; }

/* Combines `count` vectors `stride` apart, for each of the vectors that `width` elements fill. */
INLINE void accumulate(vf total[STRIP], const float *x, const vf centre[STRIP], isize count, isize stride, isize width,
                       variant how) {
  UNROLL for (int v = 0; v < STRIP; v++) total[v] = vsplat(how.neutral);
  for (isize first = 0; first < count; first += RUN) {
    vf part[STRIP];
    UNROLL for (int v = 0; v < STRIP; v++) part[v] = vsplat(how.neutral);
    for (isize i = first; i < imin(count, first + RUN); i++)
      UNROLL for (int v = 0; v < STRIP; v++)
        if (v * LANES < width)
          part[v] = how.combine(part[v], term(vload_n(x + i * stride + v * LANES, width - v * LANES), centre[v], how));
    UNROLL for (int v = 0; v < STRIP; v++) total[v] = how.combine(total[v], part[v]);
  }
}

INLINE void reduce_row(const reduce_arguments *p, isize row, variant how) {
  const float *x = p->x + row * p->count;
  const vf mean = vsplat(how.centred ? p->centre[row] : 0), centre[STRIP] = {mean, mean, mean, mean};
  vf total[STRIP];
  accumulate(total, x, centre, p->count / (STRIP * LANES), STRIP * LANES, STRIP * LANES, how);
  vf all = how.combine(how.combine(total[0], total[1]), how.combine(total[2], total[3]));
  for (isize left = p->count % (STRIP * LANES); left > 0; left -= LANES)
    all = how.combine(all, vkeep(term(vload_n(x + p->count - left, left), mean, how), left, vsplat(how.neutral)));
  p->y[row] = scale_of(p) * vfold(how.combine, all);
}

INLINE void reduce_strip(const reduce_arguments *p, isize item, variant how) {
  const isize strips = ceil_div(p->inner, STRIP * LANES), outer = item / strips, first = item % strips * STRIP * LANES;
  const isize width = p->inner - first, at = outer * p->inner + first;
  vf total[STRIP], centre[STRIP];
  UNROLL for (int v = 0; v < STRIP; v++)
    centre[v] = how.centred && v * LANES < width ? vload_n(p->centre + at + v * LANES, width - v * LANES) : vsplat(0);
  accumulate(total, p->x + outer * p->count * p->inner + first, centre, p->count, p->inner, width, how);
  UNROLL for (int v = 0; v < STRIP; v++)
    if (v * LANES < width) vstore_n(p->y + at + v * LANES, scale_of(p) * total[v], width - v * LANES);
}

INLINE void reduce_with(const reduce_arguments *p, isize begin, isize end, variant how) {
  for (isize item = begin; item < end; item++) {
    if (p->inner == 1) reduce_row(p, item, how);
    else reduce_strip(p, item, how);
  }
}

static void reduce(const reduce_arguments *p, isize begin, isize end, worker *self) {
  if (p->centre) reduce_with(p, begin, end, (variant){vadd, 0, true});
  else if (p->kind == SUM) reduce_with(p, begin, end, (variant){vadd, 0, false});
  else if (p->kind == PRODUCT) reduce_with(p, begin, end, (variant){vmul, 1, false});
  else if (p->kind == HIGHEST) reduce_with(p, begin, end, (variant){vmax, -INFINITY, false});
  else reduce_with(p, begin, end, (variant){vmin, INFINITY, false});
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
