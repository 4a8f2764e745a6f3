/* What the kernels of attention share. attention.cl says what the parameters mean. */

#define ATTENTION_PARAMETERS                                                                       \
  int queries, int keys, float factor, int zero_nans, int8 batch,                                  \
  global const real *restrict q, int q_at, int8 q_strides, int q_pitch,                            \
  global const real *restrict k, int k_at, int8 k_strides, int k_pitch,                            \
  global const real *restrict v, int v_at, int8 v_strides, int v_pitch,                            \
  global const real *restrict mask, int mask_at, int8 mask_strides, int mask_pitch, int mask_step, \
  global real *y, int y_at, int8 y_strides, int y_pitch
