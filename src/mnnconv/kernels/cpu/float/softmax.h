#pragma once

#include "vmath.h"

/* y = softmax(x * scale + mask) over a row. `mask` may be NULL and `y` may be `x`. */
INLINE void softmax_row(const float *x, float scale, const float *mask, float *y, isize count) {
  vf highest = vsplat(-INFINITY), sum = vsplat(0);
  for (isize i = 0; i < count; i += LANES) {
    vf v = vload_n(x + i, count - i) * scale;
    if (mask) v += vload_n(mask + i, count - i);
    vstore_n(y + i, v, count - i);
    highest = vabove(highest, vkeep(v, count - i, highest)); /* a NaN that this loses reaches the sum */
  }
  const float peak = vfold(vabove, highest);
  for (isize i = 0; i < count; i += LANES) {
    const vf e = vexp(vload_n(y + i, count - i) - peak);
    vstore_n(y + i, e, count - i);
    sum += vkeep(e, count - i, vsplat(0));
  }
  const float factor = 1.0f / vfold(vadd, sum);
  for (isize i = 0; i < count; i += LANES) vstore_n(y + i, vload_n(y + i, count - i) * factor, count - i);
}
