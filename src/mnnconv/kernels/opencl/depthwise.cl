/* Convolution of each channel by itself. `w` is [tap][vec4]. An item computes one vec4 of PIXELS neighbouring pixels.

   With SIDE, the window is LINES x SIDE, undilated, and moves by STEP along a line. The loops then unroll, so that all
   reads are in flight together, and the item's pixels share them.

   With INPUTS, it is a convolution in narrow groups, each of INPUTS vec4s that give OUTPUTS. `w` is then
   [channel of a group's inputs][tap][vec4]. */

#define DEPTHWISE_PARAMETERS int channels, VEC4_SOURCE x, int x_at, WINDOW_PARAMETERS, VEC4_SOURCE w, int w_at
#define DEPTHWISE_ARGUMENTS channels, x, x_at, x_spacing, x_size, window, stride, dilation, pad, w, w_at

#ifdef INPUTS
#define WEIGHTS 4
#define FIRST_INPUT(output) ((output) / (4 * OUTPUTS) * (4 * INPUTS))
#define ADDED(sum, cell) \
  mad((float4)cell.s0, factors[0], mad((float4)cell.s1, factors[1], \
      mad((float4)cell.s2, factors[2], mad((float4)cell.s3, factors[3], sum))))
#else
#define INPUTS 1
#define WEIGHTS 1
#define FIRST_INPUT(output) (output)
#define ADDED(sum, cell) mad(cell, factors[0], sum)
#endif

#define READ_FACTORS(tap)                          \
  UNROLL for (int lane = 0; lane < WEIGHTS; lane++) \
    factors[lane] = read_vec4(w, w_at + ((input * WEIGHTS + lane) * window.s0 * window.s1 + (tap)) * w_pitch)

/* The sums for the pixels from `p` on, which is (image, line, pixel, channel). */
INLINE void convolve(float4 *sums, int4 p, DEPTHWISE_PARAMETERS) {
  const int2 corner = p.s12 * stride - pad;
  const int w_pitch = (channels + 3) & ~3;
  x_at += FIRST_INPUT(p.s3);
  w_at += p.s3;
  float4 factors[WEIGHTS];
  UNROLL for (int i = 0; i < PIXELS; i++) sums[i] = 0.0f;

  UNROLL for (int input = 0; input < INPUTS; input++) {
#ifdef SIDE
    UNROLL for (int down = 0; down < LINES; down++) {
      const int line_at = x_at + 4 * input + pixel_at(x_spacing, p.s0, clamp(corner.s0 + down, 0, x_size.s0 - 1), 0);
      float4 cells[(PIXELS - 1) * STEP + SIDE];
      UNROLL for (int i = 0; i < (PIXELS - 1) * STEP + SIDE; i++)
        cells[i] = if_inside(inside(corner.s0 + down, corner.s1 + i, x_size),
                             read_vec4(x, line_at + clamp(corner.s1 + i, 0, x_size.s1 - 1) * x_spacing.s2));
      UNROLL for (int across = 0; across < SIDE; across++) {
        READ_FACTORS(down * SIDE + across);
        UNROLL for (int i = 0; i < PIXELS; i++) sums[i] = ADDED(sums[i], cells[i * STEP + across]);
      }
    }
#else
    for (int down = 0; down < window.s0; down++)
      for (int across = 0; across < window.s1; across++) {
        READ_FACTORS(down * window.s1 + across);
        UNROLL for (int i = 0; i < PIXELS; i++) {
          const int2 at = corner + (int2)(down, across) * dilation + (int2)(0, i * stride.s1);
          const bool seen = inside(at.s0, at.s1, x_size);
          const float4 cell = if_inside(seen, read_vec4(x, x_at + 4 * input + (seen ? pixel_at(x_spacing, p.s0, at.s0, at.s1) : 0)));
          sums[i] = ADDED(sums[i], cell);
        }
      }
#endif
  }
}

#ifdef SLICES

/* For a large window: SLICES items take one line of it each, and add their sums in local memory. */
kernel __attribute__((reqd_work_group_size(SLICES * ACROSS, 1, 1)))
void sliced(int count, DEPTHWISE_PARAMETERS, IMAGE_EPILOGUE_PARAMETERS) {
  local float4 shared[SLICES * PIXELS * ACROSS];
  const int across = get_local_id(0) % ACROSS, slice = get_local_id(0) / ACROSS;
  const int index = (int)get_group_id(0) * ACROSS + across;
  int4 p = vec4_of(min(index, count - 1), (int2)(y_size.s0, (y_size.s1 + PIXELS - 1) / PIXELS), channels);
  p.s2 *= PIXELS;
  float4 sums[PIXELS];
  convolve(sums, p, channels, x, x_at, x_spacing, x_size, window, stride, dilation, pad - (int2)(slice, 0), w,
           w_at + slice * SIDE * ((channels + 3) & ~3));
  UNROLL for (int i = 0; i < PIXELS; i++) shared[(slice * PIXELS + i) * ACROSS + across] = sums[i];
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = slice; i < PIXELS; i += SLICES) {
    float4 sum = 0.0f;
    UNROLL for (int other = 0; other < SLICES; other++) sum += shared[(other * PIXELS + i) * ACROSS + across];
    if (index < count && p.s2 + i < y_size.s1) FINISH_PIXEL(sum, p + (int4)(0, 0, i, 0));
  }
}

#elif !defined(GROUP)

kernel void depthwise(int count, DEPTHWISE_PARAMETERS, IMAGE_EPILOGUE_PARAMETERS) {
  if (get_global_id(0) >= count) return;
  int4 p = vec4_of(get_global_id(0), (int2)(y_size.s0, (y_size.s1 + PIXELS - 1) / PIXELS), channels);
  p.s2 *= PIXELS;
  float4 sums[PIXELS];
  convolve(sums, p, DEPTHWISE_ARGUMENTS);
  UNROLL for (int i = 0; i < PIXELS; i++)
    if (p.s2 + i < y_size.s1) FINISH_PIXEL(sums[i], p + (int4)(0, 0, i, 0));
}

#else

#include "squeeze.cl"

/* It also does to its results what `squeeze` in excitation.cl does. */
BANDED_KERNEL squeezing(DEPTHWISE_PARAMETERS, IMAGE_EPILOGUE_PARAMETERS, SQUEEZE_PARAMETERS) {
  local float4 shared[GROUP];
  const int across = (y_size.s1 + PIXELS - 1) / PIXELS;
  float4 total = 0.0f;
  if (OWN_CHANNEL < channels) EACH_IN_BAND(run, y_size.s0 * across) {
    const int line = run / across;
    const int4 p = (int4)((int)get_group_id(2), line, (run - line * across) * PIXELS, OWN_CHANNEL);
    const int at = y_at + ((p.s0 * y_size.s0 + line) * y_size.s1 + p.s2) * y_pitch + p.s3;
    float4 sums[PIXELS];
    convolve(sums, p, DEPTHWISE_ARGUMENTS);
    UNROLL for (int i = 0; i < PIXELS; i++)
      if (p.s2 + i < y_size.s1) FINISH_PIXEL(sums[i], p + (int4)(0, 0, i, 0));
    UNROLL for (int i = 0; i < PIXELS; i++)
      if (p.s2 + i < y_size.s1) total += load_vec4(y, at + i * y_pitch);
  }
  float4 column[CHUNK];
  read_column(column, get_local_id(0), hidden, weights);
  project(total, column, shared, channels, bands, hidden, weights, partial);
}

#endif
