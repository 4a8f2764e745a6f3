/* What the kernels of a matrix product share. gemm.cl says what the parameters mean. */

/* A `y_size` of zero says that the rows are evenly spaced pixels, which saves the divisions. */
#define FACTOR_PARAMETERS                                                 \
  int x_at, int8 x_strides, WINDOW_PARAMETERS, int2 y_size, int channels, \
  int w_at, int8 w_strides, int w_pitch, int depth, int part_vec4s

/* With PROLOGUE, what lies inside the image counts as function(clip(x * scale + shift)). `ahead` holds the scales and
   then the shifts, each in whole vec4s. */
#define PROLOGUE_PARAMETERS                                                                                     \
  global const float *restrict ahead, float ahead_low, float ahead_high, int ahead_function, float ahead_alpha, \
  float epsilon, int rms
#define SCALE_OF(channel) load_floats(ahead, channel)
#define SHIFT_OF(channel) load_floats(ahead, ((channels + 3) & ~3) + (channel))
#ifdef NORMALIZED
#define PREPARED mad
#else
#define PREPARED(v, scale, shift) \
  activated(clipped(mad(v, scale, shift), ahead_low, ahead_high), ahead_function, ahead_alpha)
#endif

/* With NORMALIZED as well, x is a matrix of whole vec4s whose rows are standardized first, as in rows.cl, and there is
   no clip or function. Each item finds the `means` and `factors` of the X_LOADS rows that it stages, as a `member` of
   the `team` that does so. The kernel defines OVER_TEAM, which adds up an array. */
#ifdef NORMALIZED
#define STANDARDIZED(v, i) (((v) - means[i]) * factors[i])
#define ROW_AVERAGES(averages, term, read, member, team)                                               \
  UNROLL for (int i = 0; i < X_LOADS; i++) averages[i] = 0.0f;                                         \
  for (int run = 4 * (member); run < channels; run += 16 * (team))                                     \
    UNROLL for (int j = 0; j < 4; j++)                                                                 \
      UNROLL for (int i = 0; i < X_LOADS; i++) {                                                       \
        const int own = run + 4 * (team) * j;                                                          \
        const float4 v = read(x, x_at + (corners[i].s1 ? 0 : corners[i].s0) + min(own, channels - 4)); \
        averages[i] += own < channels ? lane_sum(term) : 0.0f;                                         \
      }                                                                                                \
  OVER_TEAM(averages)                                                                                  \
  UNROLL for (int i = 0; i < X_LOADS; i++) averages[i] /= channels;
#define FIND_STATISTICS(read, member, team)                                  \
  ROW_AVERAGES(means, v, read, member, team)                                 \
  UNROLL for (int i = 0; i < X_LOADS; i++) means[i] = rms ? 0.0f : means[i]; \
  ROW_AVERAGES(factors, (v - means[i]) * (v - means[i]), read, member, team) \
  UNROLL for (int i = 0; i < X_LOADS; i++) factors[i] = rsqrt(factors[i] + epsilon);
#else
#define STANDARDIZED(v, i) (v)
#endif

#define PRODUCT_PARAMETERS                                                            \
  int rows, int columns, int parts, int y_pitch, int residual_pitch, int bias_stride, \
  int8 batch, int8 y_strides, int8 residual_strides, EPILOGUE_PARAMETERS

/* (position, line, pixel) of the first tap of a row's window. Past the last row, all taps are outside the image. */
INLINE int3 corner_of(uint row, int rows, int2 y_size, int4 x_spacing, int2 stride, int2 pad) {
  if (y_size.s0 == 0) return (int3)(row * x_spacing.s2, row < rows ? 0 : INT_MIN, 0);
  const uint line = row / y_size.s1, image = line / y_size.s0;
  const int2 at = (int2)(line - image * y_size.s0, row - line * y_size.s1) * stride - pad;
  return (int3)(pixel_at(x_spacing, image, at.s0, at.s1), row < rows ? at.s0 : INT_MIN, at.s1);
}

/* Leave a work-group's plain sum for `combine`. */
#define STORE_PART(sum, row, column) \
  ((global float4 *)y)[((int)get_group_id(2) * rows + (row)) * ((columns + 3) >> 2) + ((column) >> 2)] = sum
