/* A dense layer on a single row. Each weight is used once, so packing would gain nothing: they are read in place. */
#include "epilogue.h"

#define SUMS 4
#define PREFETCH_FLOATS 512

/* `w` is [outputs][depth], with `w_stride` between its rows. An item is LANES outputs. */
KERNEL(dot, const float *x, *w; isize depth, outputs, w_stride; float *y; epilogue post;);

static float dot_row(const float *x, const float *w, isize depth) {
  vf sum[SUMS] = {0};
  isize k = 0;
  for (; k + SUMS * LANES <= depth; k += SUMS * LANES)
    UNROLL for (int i = 0; i < SUMS * LANES; i += LANES) {
      if (i % (CACHE_LINE / 4) == 0) __builtin_prefetch(w + k + i + PREFETCH_FLOATS);
      sum[i / LANES] += vload(x + k + i) * vload(w + k + i);
    }
  for (; k < depth; k += LANES) sum[0] += vload_n(x + k, depth - k) * vload_n(w + k, depth - k);
  return vfold(vadd, (sum[0] + sum[1]) + (sum[2] + sum[3]));
}

static void dot(const dot_arguments *p, isize begin, isize end, worker *self) {
  for (isize first = begin * LANES; first < end * LANES; first += LANES) {
    const isize count = imin(LANES, p->outputs - first);
    float sums[LANES] = {0};
    for (isize i = 0; i < count; i++) sums[i] = dot_row(p->x, p->w + (first + i) * p->w_stride, p->depth);
    const epilogue post = epilogue_from(&p->post, first, first);
    finish(&post, vload(sums), 0, 0, p->y + first, count);
    activate(&post, p->y + first, 0, 1, count);
  }
}
