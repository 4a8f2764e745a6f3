/* Transcendental functions on vectors, good to a few units in the last place. NaN gives NaN. */
#pragma once

#include "../vector.h"

/* Adding 1.5 * 2^23 pushes the fraction out of the mantissa. For |x| < 2^22. */
INLINE vf vround_small(vf x) { return (x + 12582912.0f) - 12582912.0f; }

/* e^x = 2^n * e^r with |r| <= ln(2) / 2, where Taylor's series to r^6 is off by 1.2e-7. ln(2) is split into a part
   whose multiples are exact and the rest. */
INLINE vf vexp(vf x) {
  x = vclip(x, vsplat(-104.0f), vsplat(89.0f));
  const vf n = vround_small(x * 1.44269504f);
  const vf r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  const vf tail = 1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720)));
  return vscale(1.0f + r * (1.0f + r * (0.5f + r * tail)), n);
}

INLINE vf vsigmoid(vf x) { return 1.0f / (1.0f + vexp(-x)); }

/* Near zero the exponential form cancels, so the series takes over. */
INLINE vf vtanh(vf x) {
  const vf s = x * x;
  const vf series = x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835))));
  return vselect(s < 0.09f, series, vcopysign(1.0f - 2.0f / (vexp(2.0f * vabs(x)) + 1.0f), x));
}

/* erfc(|x|) within 1.5e-7: Abramowitz and Stegun, formula 7.1.26. */
INLINE vf verfc_of_magnitude(vf x) {
  const vf t = 1.0f / (1.0f + 0.3275911f * vabs(x));
  const vf p = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return p * vexp(-x * x);
}

INLINE vf verf(vf x) {
  const vf s = x * x;
  const vf series = 1.0f + s * (-1.0f / 3 + s * (0.1f + s * (-1.0f / 42 + s * (1.0f / 216 + s * (-1.0f / 1320)))));
  return vselect(s < 0.25f, 1.12837917f * x * series, vcopysign(1.0f - verfc_of_magnitude(x), x));
}

INLINE vf vgelu(vf x) {
  const vf tail = 0.5f * verfc_of_magnitude(x * 0.707106781f);
  return x * vselect(x < 0.0f, tail, 1.0f - tail);
}

/* (1 + tanh(u)) / 2 == sigmoid(2 u) */
INLINE vf vgelu_tanh(vf x) { return x / (1.0f + vexp(x * (-1.59576912f - 0.0713548163f * x * x))); }

/* log((1 + s) / (1 - s)) for |s| <= 1/3, by its series. */
INLINE vf vlog_ratio(vf s) {
  vf sum = vsplat(1.0f / 13);
  UNROLL for (int n = 11; n > 0; n -= 2) sum = sum * (s * s) + 1.0f / (float)n;
  return 2.0f * s * sum;
}

/* For finite x > 0 that is not denormal: x = 2^e * m with m in [2/3, 4/3). */
INLINE vf vlog_of_normal(vf x) {
  const vi e = ((vi)x - 0x3f2aaaab) >> 23;
  const vf m = (vf)((vi)x - e * (1 << 23));
  return __builtin_convertvector(e, vf) * 0.693147181f + vlog_ratio((m - 1.0f) / (m + 1.0f));
}

INLINE bool all_normal(vf x) {
  const vi normal = (x >= 1.17549435e-38f) & (x < INFINITY);
  return vfold(vadd, vselect(normal, vsplat(0), vsplat(1))) == 0;
}

INLINE vf vsoftplus(vf x) {
  const vf e = vexp(-vabs(x));
  return vabove(vsplat(0), x) + vlog_ratio(e / (2.0f + e));
}

/* A function that has no vector form, applied lane by lane. */
INLINE vf each_lane(float function(float), vf x) {
  for (int i = 0; i < LANES; i++) x[i] = function(x[i]);
  return x;
}
