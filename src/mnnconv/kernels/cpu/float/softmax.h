/* The passes of a softmax over a row. */
#pragma once

#include "vmath.h"

/* y = x * scale + mask, where `mask` may be NULL. Gives the maximum; a NaN that this misses reaches the sum. */
INLINE float scale_row(const float *x, float scale, const float *mask, float *y, isize count) {
  vf highest = vsplat(-INFINITY);
  for (isize i = 0; i < count; i += LANES) {
    vf v = vload_n(x + i, count - i) * scale;
    if (mask) v += vload_n(mask + i, count - i);
    vstore_n(y + i, v, count - i);
    highest = vabove(highest, vkeep(v, count - i, highest));
  }
  return vfold(vabove, highest);
}

/* y = exp(y - peak). Gives the sum. */
INLINE float exponentiate_row(float *y, float peak, isize count) {
  vf sum = vsplat(0);
  for (isize i = 0; i < count; i += LANES) {
    const vf e = vexp(vload_n(y + i, count - i) - peak);
    vstore_n(y + i, e, count - i);
    sum += vkeep(e, count - i, vsplat(0));
  }
  return vfold(vadd, sum);
}

INLINE void multiply_row(float *y, float factor, isize count) {
  for (isize i = 0; i < count; i += LANES) vstore_n(y + i, vload_n(y + i, count - i) * factor, count - i);
}
