/* The product of gemm.cl in halves, on NVIDIA's matrix units. The sums are floats.

   A warp computes WARP_ROWS x WARP_COLUMNS. A work-group has DOWN x ACROSS x SLICES warps, and its slices share out k.
   In one turn each slice takes STEPS times 16 of k. Local memory holds the tiles of STAGES turns: while one is
   multiplied, the others are on their way, in chunks of CHUNK halves. */

#include "product.cl"
#include "ptx.cl"

#define ITEMS (32 * DOWN * ACROSS * SLICES)
#define GROUP_ROWS (WARP_ROWS * DOWN)
#define GROUP_COLUMNS (WARP_COLUMNS * ACROSS)
#define TURN (16 * STEPS * SLICES)
#define STAGE_HALVES (TURN * (GROUP_ROWS + GROUP_COLUMNS))
#define X_TILE(stage) ((local half *)shared + (stage) * STAGE_HALVES)
#define W_TILE(stage) (X_TILE(stage) + GROUP_ROWS * TURN)

/* The items lie side by side along a row of a tile, so each keeps to one column and takes every so many rows. */
#define X_GAP (ITEMS * CHUNK / TURN)
#define W_GAP (ITEMS * CHUNK / GROUP_COLUMNS)
#define Y_GAP (ITEMS * 4 / GROUP_COLUMNS)
#define X_LOADS (GROUP_ROWS / X_GAP)
#define W_LOADS (TURN / W_GAP)

/* The sums leave through local memory, in rounds of 16 rows from each warp. */
#define ROUND_ROWS (16 * DOWN)
#define ROUND_STORES ((ROUND_ROWS + Y_GAP - 1) / Y_GAP)
#define SUMS_PITCH (GROUP_COLUMNS + 8)
#define SUMS_BYTES (4 * SLICES * ROUND_ROWS * SUMS_PITCH)
#define STAGES_BYTES (2 * STAGES * STAGE_HALVES)

/* The place in a tile of row `row + more`, where `more` is a constant. Each of eight rows has its runs of eight
   halves in an order of its own, so that they fall in different banks. */
INLINE local half *swizzled(local half *tile, uint row, uint more, uint column, uint width) {
  row += more % 8;
  const uint order = width < 64 ? row * width / 64 % (width / 8) : row % 8;
  return tile + (row * width + (column ^ order * 8)) + more / 8 * 8 * width;
}

/* Where the item's chunks of x lie in the turn from k: `move` from their corners, in an image of `size`, which is empty
   beyond the end. Division by way of floats is exact below 2^20. */
#define FIND_TAP(k)                                                                  \
  const int vec4 = ((k) + x_column) >> 2, tap = (vec4 + 0.5f) * per_vec4s;           \
  const int tap_line = (tap + 0.5f) * per_width, channel = 4 * (vec4 - tap * vec4s); \
  const int2 move = (int2)(tap_line, tap - tap_line * window.s1) * dilation;         \
  const int2 size = (int2)((k) + x_column < end ? x_size.s0 : 0, x_size.s1);
#define SEES(i) inside(corners[i].s1 + move.s0, corners[i].s2 + move.s1, size)

#define OVER_TEAM(values)                                   \
  UNROLL for (int bits = 1; bits < TURN / CHUNK; bits *= 2) \
    UNROLL for (int i = 0; i < X_LOADS; i++) values[i] += from_lane(values[i], bits);

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void gemm(global const half *restrict x, global const half *restrict w, FACTOR_PARAMETERS, PROLOGUE_PARAMETERS,
          PRODUCT_PARAMETERS) {
  LOCAL_TILES(shared, STAGES_BYTES > SUMS_BYTES ? STAGES_BYTES : SUMS_BYTES);
  const uint item = get_local_id(0), lane = item % 32, warp = item / 32;
  const uint across = warp % ACROSS, down = warp / ACROSS % DOWN, slice = warp / (ACROSS * DOWN) % SLICES;
  const int first_row = get_group_id(0) * GROUP_ROWS, first_column = get_group_id(1) * GROUP_COLUMNS;
  const int entry = parts > 1 ? (uint)get_group_id(2) / parts : get_group_id(2);
  const int4 at = locate(entry, batch, x_strides, w_strides, y_strides, residual_strides);
  const int vec4s = (channels + 3) >> 2, start = (get_group_id(2) - entry * parts) * part_vec4s * 4;
  const int end = min(start + part_vec4s * 4, depth);

  const int x_row = item / (TURN / CHUNK), x_column = item % (TURN / CHUNK) * CHUNK;
  const int w_row = item / (GROUP_COLUMNS / CHUNK), w_column = item % (GROUP_COLUMNS / CHUNK) * CHUNK;
  const int y_row = item / (GROUP_COLUMNS / 4), y_column = item % (GROUP_COLUMNS / 4) * 4;
  const int column = first_column + y_column;
  const float per_vec4s = native_recip((float)vec4s), per_width = native_recip((float)window.s1);
  x_at += at.s0;
  w_at += at.s1 + w_row * w_pitch + min(first_column + w_column, (columns - 1) & -CHUNK);
  int3 corners[X_LOADS];
  UNROLL for (int i = 0; i < X_LOADS; i++)
    corners[i] = corner_of(first_row + x_row + i * X_GAP, rows, y_size, x_spacing, stride, pad);

  const bool finishes = parts == 1 && column < columns;
  float4 bias = 0.0f, sums[WARP_ROWS / 16][WARP_COLUMNS / 8];
  if (finishes && starts.s0 >= 0) bias = load_floats(vectors, starts.s0 + entry * bias_stride + column);
  UNROLL for (int i = 0; i < WARP_ROWS / 16; i++)
    UNROLL for (int j = 0; j < WARP_COLUMNS / 8; j++) sums[i][j] = 0.0f;

#ifdef PROLOGUE
  float4 scales[CHUNK / 4], shifts[CHUNK / 4];
  float means[X_LOADS], factors[X_LOADS];
#endif

  /* Each turn multiplies the tiles of k, and sends for those STAGES - 1 turns on. The first turns only send. */
  int stage = 0;
  for (int k = start - (STAGES - 1) * TURN; k < end; k += TURN) {
    const int sending = stage;
    stage = stage == STAGES - 1 ? 0 : stage + 1;
#ifdef NORMALIZED
    if (k == start) { /* while the first tiles are on their way */
      FIND_STATISTICS(load_vec4, x_column / CHUNK, TURN / CHUNK)
    }
#endif
    await_copies(STAGES - 2);
#ifdef PROLOGUE /* each item prepares the chunks that it sent for, with vectors that it read a turn earlier */
    if (k >= start) {
      FIND_TAP(k)
      UNROLL for (int i = 0; i < X_LOADS; i++) {
        local uint2 *const cells = (local uint2 *)swizzled(X_TILE(stage), x_row, i * X_GAP, x_column, TURN);
        UNROLL for (int j = 0; j < CHUNK / 4; j++) {
          const float4 v = PREPARED(STANDARDIZED(widened(cells[j]), i), scales[j], shifts[j]);
          if (SEES(i)) cells[j] = narrowed(CHUNK == 8 ? v : first_lanes(v, channels - channel));
        }
      }
    }
    if (k + TURN >= start) {
      FIND_TAP(k + TURN)
      UNROLL for (int j = 0; j < CHUNK / 4; j++) {
        scales[j] = SCALE_OF(channel + 4 * j);
        shifts[j] = SHIFT_OF(channel + 4 * j);
      }
    }
#endif
    barrier(CLK_LOCAL_MEM_FENCE);
    const int next = k + (STAGES - 1) * TURN;
    if (next < end) {
      FIND_TAP(next)
      const int count = CHUNK == 8 ? 8 : min(channels - channel, 4);
      const int tap_at = x_at + pixel_at(x_spacing, 0, move.s0, move.s1) + channel;
      UNROLL for (int i = 0; i < W_LOADS; i++)
        copy_chunk(swizzled(W_TILE(sending), w_row, i * W_GAP, w_column, GROUP_COLUMNS),
                   w + (w_at + (next + i * W_GAP) * w_pitch), i * W_GAP < end - next - w_row ? CHUNK : 0);
      UNROLL for (int i = 0; i < X_LOADS; i++)
        copy_chunk(swizzled(X_TILE(sending), x_row, i * X_GAP, x_column, TURN), x + (corners[i].s0 + tap_at),
                   SEES(i) ? count : 0);
    }
    commit_copies();
    if (k < start) continue;

    UNROLL for (int step = 0; step < STEPS; step++) {
      const uint own = 16 * STEPS * slice, row = lane % 16, side = lane / 16 * 8, left = across * WARP_COLUMNS + side;
      uint4 a[WARP_ROWS / 16], b[WARP_COLUMNS / 16];
      UNROLL for (int i = 0; i < WARP_ROWS / 16; i++)
        a[i] = load_matrices(swizzled(X_TILE(stage), 16 * down + row, i * ROUND_ROWS, own + 16 * step + side, TURN));
      UNROLL for (int j = 0; j < WARP_COLUMNS / 16; j++)
        b[j] = load_transposed(swizzled(W_TILE(stage), own + row, 16 * step, left + 16 * j, GROUP_COLUMNS));
      UNROLL for (int i = 0; i < WARP_ROWS / 16; i++)
        UNROLL for (int j = 0; j < WARP_COLUMNS / 8; j++)
          sums[i][j] = multiply_add(a[i], j % 2 ? b[j / 2].hi : b[j / 2].lo, sums[i][j]);
    }
  }

  local float *const table = (local float *)shared;
  UNROLL for (int i = 0; i < WARP_ROWS / 16; i++) {
    /* All of a round's residuals are asked for before its first store, which they could not overtake. */
    const int round_row = first_row + i * ROUND_ROWS + y_row;
    float4 addends[ROUND_STORES];
    UNROLL for (int j = 0; j < ROUND_STORES; j++) {
      const int row = min(round_row + j * Y_GAP, rows - 1);
      addends[j] = 0.0f;
      if (finishes && residual) addends[j] = load_vec4(residual, residual_at + at.s3 + row * residual_pitch + column);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int j = 0; j < WARP_COLUMNS / 8; j++) {
      const int row = slice * ROUND_ROWS + 16 * down + lane / 4;
      local float *const cell = table + row * SUMS_PITCH + across * WARP_COLUMNS + 8 * j + lane % 4 * 2;
      *(local float2 *)cell = sums[i][j].lo;
      *(local float2 *)(cell + 8 * SUMS_PITCH) = sums[i][j].hi;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int j = 0; j < ROUND_STORES; j++) {
      const int row = round_row + j * Y_GAP;
      if ((Y_GAP <= ROUND_ROWS || y_row < ROUND_ROWS) && row < rows && column < columns) {
        float4 sum = bias + addends[j];
        UNROLL for (int other = 0; other < SLICES; other++)
          sum += *(local float4 *)(table + (other * ROUND_ROWS + y_row + j * Y_GAP) * SUMS_PITCH + y_column);
        if (parts > 1) STORE_PART(sum, row, column);
        else ACTIVATE(sum, entry * bias_stride + column, at.s2 + row * y_pitch + column);
      }
    }
  }
}
