#include "epilogue.h"

#include "vmath.h"

void scale_channels(const epilogue *e, float *y, isize stride, isize rows, isize channels) {
  const float *scale = e->scale, *shift = e->shift, *slope = e->slope;
  for (; rows; rows--, y += stride)
    for (isize c = 0; c < channels; c += LANES) {
      const isize n = channels - c;
      vf x = vload_n(y + c, n);
      if (scale) x = x * vload_n(scale + c, n) + vload_n(shift + c, n);
      if (slope) x = vselect(x < 0.0f, x * vload_n(slope + c, n), x);
      vstore_n(y + c, x, n);
    }
}

/* Halves go to the even neighbour. From 2^23 on, every float is whole. */
INLINE vf vround(vf x) {
  const vf magnitude = vabs(x);
  return vselect(magnitude < 8388608.0f, vcopysign((magnitude + 8388608.0f) - 8388608.0f, x), x);
}

INLINE vf vfloor(vf x) { return vselect(vround(x) > x, vround(x) - 1.0f, vround(x)); }

/* e^x - 1 == 2 t / (1 - t) with t = tanh(x / 2), which does not cancel near zero. For x <= 0. */
INLINE vf vexpm1_of_negative(vf x) {
  const vf t = vtanh(0.5f * x);
  return 2.0f * t / (1.0f - t);
}

#define MAP_IN_STRIPS(choice, strip, expression)                                           \
  case choice:                                                                             \
    for (; rows; rows--, source += x_stride, y += y_stride) {                              \
      isize c = 0;                                                                         \
      for (; strip > 1 && c + strip * LANES <= columns; c += strip * LANES) {              \
        vf results[strip];                                                                 \
        UNROLL for (int i = 0; i < strip; i++) {                                           \
          const vf x = vload(source + c + i * LANES);                                      \
          results[i] = expression;                                                         \
        }                                                                                  \
        UNROLL for (int i = 0; i < strip; i++) vstore(y + c + i * LANES, results[i]);      \
      }                                                                                    \
      for (; c < columns; c += LANES) {                                                    \
        const vf x = vload_n(source + c, columns - c);                                     \
        vstore_n(y + c, expression, columns - c);                                          \
      }                                                                                    \
    }                                                                                      \
    return;
#define MAP(choice, expression) MAP_IN_STRIPS(choice, 1, expression)
/* For a long chain of dependent operations. Several of them side by side hide each other's latency. */
#define MAP_LONG(choice, expression) MAP_IN_STRIPS(choice, 4, expression)

static float (*const scalar_functions[])(float) = {
  [EXPM1] = expm1f, [LOG1P] = log1pf, [SIN] = sinf, [COS] = cosf, [TAN] = tanf, [ASIN] = asinf, [ACOS] = acosf,
  [ATAN] = atanf, [SINH] = sinhf, [COSH] = coshf, [ASINH] = asinhf, [ACOSH] = acoshf, [ATANH] = atanhf,
};

void map_rows(unary function, float alpha, const float *source, isize x_stride, float *y, isize y_stride, isize rows,
              isize columns) {
  if (x_stride == columns && y_stride == columns) columns *= rows, rows = 1;
  switch (function) {
    MAP(IDENTITY, x)
    MAP(ABS, vabs(x))
    MAP(NEG, -x)
    MAP(SIGN, vselect(x > 0.0f, vsplat(1), vselect(x < 0.0f, vsplat(-1), x)))
    MAP(SQUARE, x * x)
    MAP(FLOOR, vfloor(x))
    MAP(CEIL, -vfloor(-x))
    MAP(ROUND, vround(x))
    MAP(SQRT, vsqrt(x))
    MAP(RSQRT, 1.0f / vsqrt(x))
    MAP(RECIPROCAL, 1.0f / x)
    MAP_LONG(EXP, vexp(x))
    MAP(LOG, all_normal(x) ? vlog_of_normal(x) : each_lane(logf, x))
    MAP(ERF, verf(x))
    MAP_LONG(TANH, vtanh(x))
    MAP_LONG(SIGMOID, vsigmoid(x))
    MAP(SOFTPLUS, vsoftplus(x))
    MAP(HARDSWISH, x * vclip(x * (1.0f / 6) + 0.5f, vsplat(0), vsplat(1)))
    MAP_LONG(SILU, x / (1.0f + vexp(-x)))
    MAP_LONG(GELU, vgelu(x))
    MAP_LONG(GELU_TANH, vgelu_tanh(x))
    MAP(LEAKY_RELU, vselect(x < 0.0f, x * alpha, x))
    MAP(ELU, vselect(x < 0.0f, alpha * vexpm1_of_negative(x), x))
  }
  for (isize row = 0; row < rows; row++)
    for (isize c = 0; c < columns; c++) y[row * y_stride + c] = scalar_functions[function](source[row * x_stride + c]);
}
