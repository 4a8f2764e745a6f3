/* What a kernel does to its results while they are still in registers or in the first-level cache. */
#pragma once

#include "../vector.h"

CHOICES(unary, IDENTITY, ABS, NEG, SIGN, SQUARE, FLOOR, CEIL, ROUND, SQRT, RSQRT, RECIPROCAL, EXP, EXPM1, LOG,
        LOG1P, ERF, SIN, COS, TAN, ASIN, ACOS, ATAN, SINH, COSH, TANH, ASINH, ACOSH, ATANH,
        SIGMOID, SOFTPLUS, HARDSWISH, SILU, GELU, GELU_TANH, LEAKY_RELU, ELU);

/* y = function(prelu(clip(sum + bias + residual) * scale + shift)). A stage whose pointer is NULL is left out.
   `bias`, `scale`, `shift` and `slope` have an element per channel. The residual may be the output itself. */
RECORD(epilogue,
  const float *bias, *residual; isize residual_stride; float low, high;
  const float *scale, *shift, *slope; unary function; float alpha;
);

#define NO_EPILOGUE ((epilogue){.low = -INFINITY, .high = INFINITY})

/* The epilogue of a part of the output that starts at `channel`, and `offset` elements into the residual. */
INLINE epilogue epilogue_from(const epilogue *whole, isize channel, isize offset) {
  epilogue e = *whole;
  if (e.bias) e.bias += channel;
  if (e.residual) e.residual += offset;
  if (e.scale) e.scale += channel, e.shift += channel;
  if (e.slope) e.slope += channel;
  return e;
}

/* The stages up to the clip for `n` lanes at `channel`, and `offset` elements into the residual; then the store. */
INLINE void finish(const epilogue *e, vf sum, isize channel, isize offset, float *y, isize n) {
  if (e->bias) sum += vload_n(e->bias + channel, n);
  if (e->residual) sum += vload_n(e->residual + offset, n);
  vstore_n(y, vclip(sum, vsplat(e->low), vsplat(e->high)), n);
}

/* y = function(x) for a matrix. `alpha` is the parameter of LEAKY_RELU and ELU. */
#define map_rows SYMBOL(map_rows)
void map_rows(unary function, float alpha, const float *x, isize x_stride, float *y, isize y_stride, isize rows,
              isize columns);

#define scale_channels SYMBOL(scale_channels)
void scale_channels(const epilogue *e, float *y, isize stride, isize rows, isize channels);

/* The stages after the clip, in place. */
INLINE void activate(const epilogue *e, float *y, isize stride, isize rows, isize channels) {
  if (e->scale || e->slope) scale_channels(e, y, stride, rows, channels);
  if (e->function != IDENTITY) map_rows(e->function, e->alpha, y, stride, y, stride, rows, channels);
}
