/* The attention of attention.cl in halves, on NVIDIA's matrix units. Scores, softmax and sums are floats.

   Each of a work-group's WARPS takes 16 queries, and holds them and their scores in registers. A lane has a share in
   two queries. The group goes through the keys BLOCK at a time, while the next block is on its way to local memory. */

#include "heads.cl"
#include "ptx.cl"

#define ITEMS (32 * WARPS)
#define DEPTH_STEPS ((DEPTH + 3) / 4)
#define WIDTH_STEPS ((WIDTH + 3) / 4)
#define K_PITCH (16 * DEPTH_STEPS + 8) /* an odd number of eights, so that keys fall in different banks */
#define V_PITCH (16 * WIDTH_STEPS + 8)
#define STAGE_HALVES (BLOCK * (K_PITCH + V_PITCH))
#define K_TILE ((local half *)shared + stage * STAGE_HALVES)
#define V_TILE (K_TILE + BLOCK * K_PITCH)
#define PAIR_FROM_LANE(pair, bits) (float2)(from_lane((pair).s0, bits), from_lane((pair).s1, bits))

/* Send for BLOCK rows of `length` halves. Zeros fill each row to `steps` times 16, and the rows from `count` on. */
INLINE void fetch(local half *tile, int steps, global const half *x, int x_pitch, int count, int length) {
  const uint chunks = 16 * steps / CHUNK;
  UNROLL for (int i = 0; i < (BLOCK * chunks + ITEMS - 1) / ITEMS; i++) {
    const uint cell = (uint)get_local_id(0) + i * ITEMS;
    const int row = cell / chunks, column = cell % chunks * CHUNK;
    if (BLOCK * chunks % ITEMS == 0 || row < BLOCK)
      copy_chunk(tile + row * (16 * steps + 8) + column, x + (row * x_pitch + column),
                 row < count ? clamp(length - column, 0, CHUNK) : 0);
  }
}

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void attend(ATTENTION_PARAMETERS) {
  LOCAL_TILES(shared, 2 * 2 * STAGE_HALVES);
  const uint item = get_local_id(0), lane = item % 32;
  const int pair = lane % 4 * 2;
  const int2 own = (int)(get_group_id(0) * 16 * WARPS + item / 32 * 16 + lane / 4) + (int2)(0, 8);
  const int2 query = min(own, queries - 1);
  const int4 at = locate(get_group_id(1), batch, q_strides, k_strides, v_strides, y_strides);
  const int2 mask_rows = mask_at + locate(get_group_id(1), batch, mask_strides, 0, 0, 0).s0 + query * mask_pitch;

#define Q_PAIR(row, column) \
  ((column) < 4 * DEPTH ? *(global const uint *)(q + (q_at + at.s0 + (row) * q_pitch + (column))) : 0)
  uint4 q_steps[DEPTH_STEPS];
  UNROLL for (int i = 0; i < DEPTH_STEPS; i++) {
    const int column = 16 * i + pair;
    q_steps[i] = (uint4)(Q_PAIR(query.s0, column), Q_PAIR(query.s1, column), Q_PAIR(query.s0, column + 8),
                         Q_PAIR(query.s1, column + 8));
  }

  float2 top = -INFINITY, total = 0.0f;
  float4 sums[2 * WIDTH_STEPS];
  UNROLL for (int j = 0; j < 2 * WIDTH_STEPS; j++) sums[j] = 0.0f;

  int stage = 0;
  for (int first = -BLOCK; first < keys; first += BLOCK) {
    await_copies(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    const int next = first + BLOCK;
    if (next < keys) {
      fetch(K_TILE, DEPTH_STEPS, k + (k_at + at.s1 + next * k_pitch), k_pitch, keys - next, 4 * DEPTH);
      fetch(V_TILE, WIDTH_STEPS, v + (v_at + at.s2 + next * v_pitch), v_pitch, keys - next, 4 * WIDTH);
    }
    commit_copies();
    stage = 1 - stage;
    if (first < 0) continue;

    float4 scores[BLOCK / 8], added[BLOCK / 8];
    UNROLL for (int j = 0; j < BLOCK / 8; j++) scores[j] = added[j] = 0.0f;
#ifdef MASKED
    UNROLL for (int j = 0; j < BLOCK / 8; j++) {
      const int4 cells = mask_rows.s0011 + min(first + 8 * j + pair + (int4)(0, 1, 0, 1), keys - 1) * mask_step;
      added[j] = (float4)(read_real(mask, cells.s0), read_real(mask, cells.s1), read_real(mask, cells.s2),
                          read_real(mask, cells.s3));
    }
#endif
    UNROLL for (int i = 0; i < DEPTH_STEPS; i++)
      UNROLL for (int j = 0; j < BLOCK / 16; j++) {
        const uint4 b = load_matrices(K_TILE + (16 * j + lane / 16 * 8 + lane % 8) * K_PITCH + 16 * i + (lane & 8));
        scores[2 * j] = multiply_add(q_steps[i], b.lo, scores[2 * j]);
        scores[2 * j + 1] = multiply_add(q_steps[i], b.hi, scores[2 * j + 1]);
      }
    UNROLL for (int j = 0; j < BLOCK / 8; j++) scores[j] = mad(scores[j], factor, added[j]);
    if (next > keys)
      UNROLL for (int j = 0; j < BLOCK / 8; j++)
        scores[j] = first + 8 * j + pair + (int4)(0, 1, 0, 1) < keys ? scores[j] : (float4)-INFINITY;

    const float2 former = top;
    UNROLL for (int j = 0; j < BLOCK / 8; j++) top = fmax(top, fmax(scores[j].even, scores[j].odd));
    UNROLL for (int bits = 1; bits <= 2; bits++) top = fmax(top, PAIR_FROM_LANE(top, bits));
    const float2 base = top == -INFINITY ? (float2)0.0f : top, fading = native_exp(former - base);
    total *= fading;
    UNROLL for (int j = 0; j < 2 * WIDTH_STEPS; j++) sums[j] *= fading.s0011;

    UNROLL for (int i = 0; i < BLOCK / 16; i++) {
      const float4 left = native_exp(scores[2 * i] - base.s0011), right = native_exp(scores[2 * i + 1] - base.s0011);
      const uint4 weights = (uint4)(to_halves(left.lo), to_halves(left.hi), to_halves(right.lo), to_halves(right.hi));
      total += (left.even + left.odd) + (right.even + right.odd);
      UNROLL for (int j = 0; j < WIDTH_STEPS; j++) {
        const uint4 b = load_transposed(V_TILE + (16 * i + lane % 16) * V_PITCH + 16 * j + lane / 16 * 8);
        sums[2 * j] = multiply_add(weights, b.lo, sums[2 * j]);
        sums[2 * j + 1] = multiply_add(weights, b.hi, sums[2 * j + 1]);
      }
    }
  }

  UNROLL for (int bits = 1; bits <= 2; bits++) total += PAIR_FROM_LANE(total, bits);
  const float4 share = (1.0f / total).s0011;
  UNROLL for (int j = 0; j < 2 * WIDTH_STEPS; j++) {
    float4 result = sums[j] * share;
    if (zero_nans) result = total.s0011 > 0.0f ? result : (float4)0.0f;
    const int2 cells = y_at + at.s3 + own * y_pitch + 8 * j + pair;
    if (8 * j + pair < 4 * WIDTH) {
      if (own.s0 < queries) *(global uint *)(y + cells.s0) = to_halves(result.lo);
      if (own.s1 < queries) *(global uint *)(y + cells.s1) = to_halves(result.hi);
    }
  }
}
