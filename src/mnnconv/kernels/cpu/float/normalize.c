/* Softmax and layer normalisation, over dense memory. The output may be the input. */
#include "softmax.h"

/* Over the middle axis of [outer][count][inner]. An item is a vector of `inner`, or a row if `inner` is 1. */
KERNEL(softmax, const float *x; float *y; isize count, inner;);

static void softmax_columns(const float *x, float *y, isize count, isize stride, isize n) {
  vf peak = vsplat(-INFINITY), sum = vsplat(0);
  for (isize i = 0; i < count; i++) peak = vabove(peak, vload_n(x + i * stride, n));
  for (isize i = 0; i < count; i++) {
    const vf e = vexp(vload_n(x + i * stride, n) - peak);
    vstore_n(y + i * stride, e, n);
    sum += e;
  }
  const vf factor = 1.0f / sum;
  for (isize i = 0; i < count; i++) vstore_n(y + i * stride, vload_n(y + i * stride, n) * factor, n);
}

static void softmax(const softmax_arguments *p, isize begin, isize end, worker *self) {
  const isize vectors = ceil_div(p->inner, LANES);
  for (isize item = begin; item < end; item++) {
    if (p->inner == 1) {
      float *y = p->y + item * p->count;
      const float peak = scale_row(p->x + item * p->count, 1, NULL, y, p->count);
      multiply_row(y, 1.0f / exponentiate_row(y, peak, p->count), p->count);
      continue;
    }
    const isize first = item % vectors * LANES, offset = item / vectors * p->count * p->inner + first;
    softmax_columns(p->x + offset, p->y + offset, p->count, p->inner, p->inner - first);
  }
}

/* An item is a row of `count`. `gamma` and `beta` are both NULL or neither. With `rms` the mean is taken as zero. */
KERNEL(layer_norm, const float *x, *gamma, *beta; float *y; isize count, rms; float epsilon;);

/* The mean of x - centre, or of its square. Four sums hide the latency of an addition. */
INLINE float moment(const float *x, isize count, float centre, bool squared) {
  vf sum[4] = {0};
  isize i = 0;
  for (; i + 4 * LANES <= count; i += 4 * LANES)
    UNROLL for (int v = 0; v < 4; v++) {
      const vf d = vload(x + i + v * LANES) - centre;
      sum[v] += squared ? d * d : d;
    }
  for (; i < count; i += LANES) {
    const vf d = vkeep(vload_n(x + i, count - i) - centre, count - i, vsplat(0));
    sum[0] += squared ? d * d : d;
  }
  return vfold(vadd, (sum[0] + sum[1]) + (sum[2] + sum[3])) / (float)count;
}

static void layer_norm(const layer_norm_arguments *p, isize begin, isize end, worker *self) {
  const isize count = p->count;
  const float *gamma = p->gamma, *beta = p->beta;
  for (isize row = begin; row < end; row++) {
    const float *x = p->x + row * count;
    float *y = p->y + row * count;
    const float mean = p->rms ? 0 : moment(x, count, 0, false);
    const float factor = 1.0f / sqrtf(moment(x, count, mean, true) + p->epsilon);
    for (isize i = 0; i < count; i += LANES) {
      vf v = (vload_n(x + i, count - i) - mean) * factor;
      if (gamma) v = v * vload_n(gamma + i, count - i) + vload_n(beta + i, count - i);
      vstore_n(y + i, v, count - i);
    }
  }
}
