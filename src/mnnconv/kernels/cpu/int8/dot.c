/* A dense layer on one row of floats, with int8 weights. Memory bounds it, so they are widened as they are read. */
#include "results.h"

#define PREFETCH_BYTES 2048

/* `w` is [outputs][depth]; `scale` and `bias` have an element for each output. An item is an output. */
KERNEL(int8_dot, const float *x, *scale, *bias; const int8_t *w; isize depth; float *y; float low, high;);

static void int8_dot(const int8_dot_arguments *p, isize begin, isize end, worker *self) {
  const float *x = p->x;
  for (isize output = begin; output < end; output++) {
    const int8_t *w = p->w + output * p->depth;
    vf sum[4] = {0};
    isize k = 0;
    for (; k + BYTES <= p->depth; k += BYTES) {
      __builtin_prefetch(w + k + PREFETCH_BYTES);
      UNROLL for (int i = 0; i < BYTES; i += LANES)
        sum[i / LANES] += vload(x + k + i) * vfloat(vwiden_weights(w + k + i));
    }
    float total = vfold(vadd, (sum[0] + sum[1]) + (sum[2] + sum[3]));
    for (; k < p->depth; k++) total += x[k] * w[k];
    p->y[output] = vclip(vsplat(total * p->scale[output] + p->bias[output]), vsplat(p->low), vsplat(p->high))[0];
  }
}
