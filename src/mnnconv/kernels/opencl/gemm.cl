/* A batch of matrix products with an epilogue, y[row][column] = finish(sum over k of x[row][k] * w[k][column]).

   It is also the convolution: a row is an output pixel, and k runs over the window's taps and, within each tap, over
   the channels rounded up to vec4s. A plain matrix is an image with a window of one tap. Rows of `w` from `depth` on
   count as zeros.

   A work-item computes ITEM_ROWS x ITEM_VEC4S vec4s. A work-group has DOWN x ACROSS x SLICES items; its slices share
   out k, and add their sums in local memory. That keeps a large device busy on a layer with few pixels. Where it is
   not enough, `parts` work-groups share out k as well. They leave plain sums in `y`, as floats, for `combine` to add.

   With STAGE, the group copies STAGE vec4s of k for each slice to local memory at a time, and fetches the next while
   it multiplies. Without, each item reads for itself, which suits devices whose local memory is only a cache.

   With SEPARABLE, which needs STAGE, the window belongs to a 3 x 3 depthwise convolution ahead of a pointwise one.
   The group computes the first's results as it stages them. `taps` holds a row for each tap, and then the bias.

   With HALVES, which needs HALF and a device with 16-bit arithmetic, the factors stay halves. An item adds up runs of
   16 products in halves, and the runs in floats, so that the error does not grow with the depth. */

#include "product.cl"

#ifdef ITEM_ROWS

#define ITEMS (DOWN * ACROSS * SLICES)
#define GROUP_ROWS (ITEM_ROWS * DOWN)
#define GROUP_VEC4S (ITEM_VEC4S * ACROSS)
#define STAGE_VEC4S (STAGE * SLICES)
#define X_PITCH (STAGE_VEC4S + 1) /* odd, so that rows fall in different banks */
#define X_LOADS ((GROUP_ROWS * STAGE_VEC4S + ITEMS - 1) / ITEMS)
#define W_LOADS ((4 * STAGE_VEC4S * GROUP_VEC4S + ITEMS - 1) / ITEMS)
#define STAGED (STAGE ? GROUP_ROWS * X_PITCH + 4 * STAGE_VEC4S * GROUP_VEC4S : 0)
#define SUMS (SLICES > 1 ? ITEMS * ITEM_ROWS : 1)

#if HALVES
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define factor4 half4
#define as_factors(v) convert_half4(v)
#ifdef IMAGE
#define read_factors(x, at) read_imageh(x, (at) >> 2)
#else
#define read_factors(x, at) (*(global const half4 *)((x) + (at)))
#endif
#define END_RUN                                   \
  UNROLL for (int i = 0; i < ITEM_ROWS; i++)      \
    UNROLL for (int j = 0; j < ITEM_VEC4S; j++) { \
      sums[i][j] += convert_float4(runs[i][j]);   \
      runs[i][j] = ZEROS;                         \
    }
#else
#define factor4 float4
#define as_factors(v) (v)
#define read_factors read_vec4
#define runs sums
#define END_RUN
#endif
#define ZEROS as_factors((float4)0.0f)
#define RUN_VEC4S 4

/* The vec4 that lies `move` from the corner of row `i`'s window. */
#define SEES(i, move) inside(corners[i].s1 + move.s0, corners[i].s2 + move.s1, x_size)
#define READ_TAP(i, move, channel) \
  read_factors(x, corners[i].s0 + (x_at + pixel_at(x_spacing, 0, move.s0, move.s1) + channel))
#define TAP(i, move, channel) (SEES(i, move) ? READ_TAP(i, move, channel) : ZEROS)
#define FIRST_LANES(v, count) as_factors(first_lanes(convert_float4(v), count))

#define MULTIPLY(lane)                       \
  UNROLL for (int i = 0; i < ITEM_ROWS; i++) \
    UNROLL for (int j = 0; j < ITEM_VEC4S; j++) runs[i][j] = mad((factor4)a[i].s##lane, b[lane][j], runs[i][j]);

#define STORE(sum, row, column)                                                       \
  if ((row) < rows && (column) < columns) {                                           \
    if (parts > 1)                                                                    \
      STORE_PART(sum, row, column);                                                   \
    else                                                                              \
      FINISH(sum, entry * bias_stride + (column), at.s2 + (row) * y_pitch + (column), \
             at.s3 + (row) * residual_pitch + (column));                              \
  }

#define GEMM_PARAMETERS VEC4_SOURCE x, VEC4_SOURCE w, FACTOR_PARAMETERS, PROLOGUE_PARAMETERS, PRODUCT_PARAMETERS

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
#ifdef SEPARABLE
void separable(global const float *restrict taps, float taps_low, float taps_high, int taps_function, float taps_alpha,
               GEMM_PARAMETERS)
#else
void gemm(GEMM_PARAMETERS)
#endif
{
#if HALVES
  local float4 shared[SUMS];
  local half4 tiles[STAGED ? STAGED : 1];
#else
  local float4 shared[STAGED > SUMS ? STAGED : SUMS];
#define tiles shared
#endif
  const int item = get_local_id(0), slice = item / (ACROSS * DOWN);
#if STAGE
  /* Four neighbouring items make a square. They then read local memory in pairs, at half the cost on some GPUs. */
  const int across = item % 2 + item / 4 % (ACROSS / 2) * 2, down = item / 2 % 2 + item / (2 * ACROSS) % (DOWN / 2) * 2;
#else
  const int across = item % ACROSS, down = item / ACROSS % DOWN;
#endif
  const int first_row = get_group_id(0) * GROUP_ROWS, first_column = get_group_id(1) * GROUP_VEC4S * 4;
  const int entry = parts > 1 ? (uint)get_group_id(2) / parts : get_group_id(2);
  const int4 at = locate(entry, batch, x_strides, w_strides, y_strides, residual_strides);
  const int vec4s = (channels + 3) >> 2, start = (get_group_id(2) - entry * parts) * part_vec4s;
  const int end = min(start + part_vec4s, (depth + 3) >> 2);
  x_at += at.s0;
  w_at += at.s1;

  float4 sums[ITEM_ROWS][ITEM_VEC4S];
  factor4 a[ITEM_ROWS], b[4][ITEM_VEC4S];
#if HALVES
  half4 runs[ITEM_ROWS][ITEM_VEC4S];
#endif
  UNROLL for (int i = 0; i < ITEM_ROWS; i++)
    UNROLL for (int j = 0; j < ITEM_VEC4S; j++) sums[i][j] = 0.0f, runs[i][j] = ZEROS;

#if STAGE
  local factor4 *const x_tile = tiles, *const w_tile = tiles + GROUP_ROWS * X_PITCH;
  const int x_row = item / STAGE_VEC4S, x_vec4 = item % STAGE_VEC4S;
  const float per_vec4s = 1.0f / vec4s, per_width = 1.0f / window.s1;
  int3 corners[X_LOADS];
  factor4 x_next[X_LOADS], w_next[W_LOADS];
  UNROLL for (int i = 0; i < X_LOADS; i++)
    corners[i] = corner_of(first_row + x_row + i * (ITEMS / STAGE_VEC4S), rows, y_size, x_spacing, stride, pad);

#ifdef NORMALIZED
#define OWN_ROW(i) (x_tile + min(x_row + (i) * (ITEMS / STAGE_VEC4S), GROUP_ROWS) * X_PITCH)
#define OVER_TEAM(values)                                                                \
  barrier(CLK_LOCAL_MEM_FENCE);                                                          \
  UNROLL for (int i = 0; i < X_LOADS; i++) OWN_ROW(i)[x_vec4] = (float4)values[i];       \
  barrier(CLK_LOCAL_MEM_FENCE);                                                          \
  UNROLL for (int i = 0; i < X_LOADS; i++) {                                             \
    values[i] = 0.0f;                                                                    \
    for (int other = 0; other < STAGE_VEC4S; other++) values[i] += OWN_ROW(i)[other].s0; \
  }
  float means[X_LOADS], factors[X_LOADS];
  FIND_STATISTICS(read_vec4, x_vec4, STAGE_VEC4S)
#endif

  /* Each turn fetches stage k to registers, multiplies the stage before it, and then puts k in that one's place. */
  for (int k = start; k < end + STAGE_VEC4S; k += STAGE_VEC4S) {
    /* Division by way of floats is exact below 2^20. */
    const int tap = (k + x_vec4 + 0.5f) * per_vec4s, channel = 4 * (k + x_vec4 - tap * vec4s);
    UNROLL for (int i = 0; i < W_LOADS; i++) {
      const uint cell = (uint)item + i * ITEMS;
      const int row = 4 * k + cell / GROUP_VEC4S, column = first_column + 4 * (cell % GROUP_VEC4S);
      w_next[i] = ZEROS;
      if (row < min(depth, 4 * end) && column < columns) w_next[i] = read_factors(w, w_at + row * w_pitch + column);
    }
    UNROLL for (int i = 0; i < X_LOADS; i++) x_next[i] = ZEROS;
#ifndef SEPARABLE
    const int tap_line = (tap + 0.5f) * per_width;
    const int2 move = (int2)(tap_line, tap - tap_line * window.s1) * dilation;
#endif
#ifdef PROLOGUE
    const float4 scale = SCALE_OF(channel), shift = SHIFT_OF(channel);
#endif
#ifdef SEPARABLE
    if (k + x_vec4 < end) {
      float4 filtered[X_LOADS];
      UNROLL for (int i = 0; i < X_LOADS; i++) filtered[i] = load_floats(taps, 9 * 4 * vec4s + channel);
      UNROLL for (int cell = 0; cell < 9; cell++) {
        const int2 move = (int2)(cell / 3, cell % 3) * dilation;
        const float4 weight = load_floats(taps, cell * 4 * vec4s + channel);
        UNROLL for (int i = 0; i < X_LOADS; i++) {
          const int at = SEES(i, move) ? corners[i].s0 + pixel_at(x_spacing, 0, move.s0, move.s1) : 0;
          filtered[i] = mad(if_inside(SEES(i, move), convert_float4(read_factors(x, x_at + at + channel))), weight, filtered[i]);
        }
      }
      UNROLL for (int i = 0; i < X_LOADS; i++)
        x_next[i] = as_factors(activated(clipped(filtered[i], taps_low, taps_high), taps_function, taps_alpha));
    }
#else
    /* Under two nested conditions, NVIDIA's Vulkan compiler would copy each result at once, and so wait for it. */
    UNROLL for (int i = 0; i < X_LOADS; i++)
      if ((k + x_vec4 < end) & SEES(i, move)) x_next[i] = READ_TAP(i, move, channel);
#endif
    if (k > start) {
      UNROLL for (int step = 0; step < STAGE; step++) {
        const int vec4 = step * SLICES + slice;
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) a[i] = x_tile[(down + i * DOWN) * X_PITCH + vec4];
        UNROLL for (int lane = 0; lane < 4; lane++)
          UNROLL for (int j = 0; j < ITEM_VEC4S; j++)
            b[lane][j] = w_tile[(4 * vec4 + lane) * GROUP_VEC4S + across + j * ACROSS];
        MULTIPLY(0) MULTIPLY(1) MULTIPLY(2) MULTIPLY(3)
        if (step % RUN_VEC4S == RUN_VEC4S - 1 || step == STAGE - 1) { END_RUN }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int i = 0; i < X_LOADS; i++) {
      const int row = x_row + i * (ITEMS / STAGE_VEC4S);
#ifdef PROLOGUE /* only now, so that the fetch is not waited for */
      if (k + x_vec4 < end && SEES(i, move))
        x_next[i] = as_factors(PREPARED(STANDARDIZED(convert_float4(x_next[i]), i), scale, shift));
#endif
      if (channel + 4 > channels) x_next[i] = FIRST_LANES(x_next[i], channels - channel);
      if (X_LOADS * ITEMS == GROUP_ROWS * STAGE_VEC4S || row < GROUP_ROWS) x_tile[row * X_PITCH + x_vec4] = x_next[i];
    }
    UNROLL for (int i = 0; i < W_LOADS; i++)
      if (W_LOADS * ITEMS == 4 * STAGE_VEC4S * GROUP_VEC4S || item + i * ITEMS < 4 * STAGE_VEC4S * GROUP_VEC4S)
        w_tile[item + i * ITEMS] = w_next[i];
    barrier(CLK_LOCAL_MEM_FENCE);
  }
#else
  int3 corners[ITEM_ROWS];
  int w_columns[ITEM_VEC4S];
  UNROLL for (int i = 0; i < ITEM_ROWS; i++)
    corners[i] = corner_of(first_row + down + i * DOWN, rows, y_size, x_spacing, stride, pad);
  UNROLL for (int j = 0; j < ITEM_VEC4S; j++)
    w_columns[j] = w_at + min(first_column + 4 * (across + j * ACROSS), (columns - 1) & ~3);

  for (int k = start + slice, steps = 0; k < end;) {
    const int tap = k / vec4s, tap_line = tap / window.s1, tap_end = min(end, (tap + 1) * vec4s);
    const int2 move = (int2)(tap_line, tap - tap_line * window.s1) * dilation;
    for (; k < tap_end; k += SLICES) {
      const int channel = 4 * (k - tap * vec4s);
      UNROLL for (int i = 0; i < ITEM_ROWS; i++) a[i] = TAP(i, move, channel);
#ifdef PROLOGUE
      UNROLL for (int i = 0; i < ITEM_ROWS; i++)
        if (SEES(i, move)) a[i] = as_factors(PREPARED(convert_float4(a[i]), SCALE_OF(channel), SHIFT_OF(channel)));
#endif
      UNROLL for (int lane = 0; lane < 4; lane++)
        UNROLL for (int j = 0; j < ITEM_VEC4S; j++)
          b[lane][j] = read_factors(w, min(4 * k + lane, depth - 1) * w_pitch + w_columns[j]);
      if (channel + 4 > channels) {
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) a[i] = FIRST_LANES(a[i], channels - channel);
        UNROLL for (int lane = 1; lane < 4; lane++)
          UNROLL for (int j = 0; j < ITEM_VEC4S; j++) b[lane][j] = channel + lane < channels ? b[lane][j] : ZEROS;
      }
      MULTIPLY(0) MULTIPLY(1) MULTIPLY(2) MULTIPLY(3)
      if (HALVES && ++steps % RUN_VEC4S == 0) { END_RUN }
    }
  }
  END_RUN
#endif

  UNROLL for (int j = 0; j < ITEM_VEC4S; j++) {
#if SLICES > 1
    if (j) barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
      shared[(slice * GROUP_ROWS + down + i * DOWN) * ACROSS + across] = sums[i][j];
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int i = 0; i < (ITEM_ROWS + SLICES - 1) / SLICES; i++) {
      const int cell = item + i * ITEMS;
      if (cell < GROUP_ROWS * ACROSS) {
        float4 sum = shared[cell];
        UNROLL for (int other = 1; other < SLICES; other++) sum += shared[other * GROUP_ROWS * ACROSS + cell];
        STORE(sum, first_row + cell / ACROSS, first_column + 4 * (cell % ACROSS + j * ACROSS));
      }
    }
#else
    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
      STORE(sums[i][j], first_row + down + i * DOWN, first_column + 4 * (across + j * ACROSS));
#endif
  }
}

#else

/* `partial` is [entry][part][row][vec4]. An item finishes one vec4. */
kernel void combine(int count, global const float4 *partial, PRODUCT_PARAMETERS) {
  if (get_global_id(0) >= count) return;
  const int4 p = vec4_of(get_global_id(0), (int2)(1, rows), columns);
  const int entry = p.s0, row = p.s2, column = p.s3, size = rows * ((columns + 3) >> 2);
  const int4 at = locate(entry, batch, y_strides, residual_strides, 0, 0);
  partial += get_global_id(0) + entry * (parts - 1) * size;
  float4 sum = 0.0f;
#pragma unroll 4
  for (int part = 0; part < parts; part++) sum += partial[part * size];
  FINISH(sum, entry * bias_stride + column, at.s0 + row * y_pitch + column, at.s1 + row * residual_pitch + column);
}

#endif
