/* y = softmax(q @ k * factor + mask) @ v, with the scores in local memory only.

   Queries and keys have DEPTH vec4s, and values WIDTH. A work-group has TEAMS teams of TEAM items, and each team takes
   TEAM_QUERIES queries. It goes through the keys BLOCK at a time. Each query keeps its highest score so far, and its
   sums are scaled down whenever that rises. With `zero_nans`, a query that is wholly masked gives zeros. */

#include "heads.cl"

#define TEAM 16
#define ITEMS (TEAMS * TEAM)
#define QUERIES (TEAMS * TEAM_QUERIES)
#define ITEM_KEYS 4
#define BLOCK (ITEM_KEYS * TEAM)
#define ITEM_VEC4S ((WIDTH + TEAM - 1) / TEAM)
#define PITCH (DEPTH | 1) /* odd, so that keys fall in different banks */
#define EACH_QUERY UNROLL for (int i = 0; i < TEAM_QUERIES; i++)

/* Rows from `first` on go to `tile`. Those from `count` on are zeros. */
#define FETCH(tile, pitch, rows, vec4s, x, at, x_pitch, first, count)                                   \
  UNROLL for (int i = 0; i < (rows * vec4s + ITEMS - 1) / ITEMS; i++) {                                 \
    const int row = (item + i * ITEMS) / vec4s, vec4 = (item + i * ITEMS) % vec4s;                      \
    const float4 cell = load_vec4(x, at + min(first + row, count - 1) * x_pitch + 4 * vec4);            \
    if (rows * vec4s % ITEMS == 0 || row < rows) tile[row * pitch + vec4] = first + row < count ? cell : 0.0f; \
  }

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void attend(ATTENTION_PARAMETERS) {
  local float4 q_tile[QUERIES * PITCH], v_tile[BLOCK * WIDTH];
  local float4 k_tile[BLOCK * PITCH > QUERIES * TEAM ? BLOCK * PITCH : QUERIES * TEAM]; /* and then the weights */
  local float shares[QUERIES * TEAM]; /* what members tell their team */
  const int item = get_local_id(0), member = item % TEAM, own = item / TEAM * TEAM_QUERIES;
  const int first_query = get_group_id(0) * QUERIES;
  const int4 at = locate(get_group_id(1), batch, q_strides, k_strides, v_strides, y_strides);
  mask_at += locate(get_group_id(1), batch, mask_strides, 0, 0, 0).s0;
  FETCH(q_tile, PITCH, QUERIES, DEPTH, q, q_at + at.s0, q_pitch, first_query, queries)

  float tops[TEAM_QUERIES], totals[TEAM_QUERIES];
  float4 sums[TEAM_QUERIES][ITEM_VEC4S];
  EACH_QUERY {
    tops[i] = -INFINITY;
    totals[i] = 0.0f;
    UNROLL for (int j = 0; j < ITEM_VEC4S; j++) sums[i][j] = 0.0f;
  }

  for (int first = 0; first < keys; first += BLOCK) {
    /* An item scores the keys `first + member + TEAM * lane`. */
    const int4 own_keys = first + member + TEAM * (int4)(0, 1, 2, 3);
    float4 scores[TEAM_QUERIES], dots[TEAM_QUERIES];
    EACH_QUERY {
      const int query = min(first_query + own + i, queries - 1);
      const int4 cells = mask_at + query * mask_pitch + min(own_keys, keys - 1) * mask_step;
      scores[i] = dots[i] = 0.0f;
      if (mask)
        scores[i] = (float4)(read_real(mask, cells.s0), read_real(mask, cells.s1), read_real(mask, cells.s2),
                             read_real(mask, cells.s3));
    }
    FETCH(k_tile, PITCH, BLOCK, DEPTH, k, k_at + at.s1, k_pitch, first, keys)
    FETCH(v_tile, WIDTH, BLOCK, WIDTH, v, v_at + at.s2, v_pitch, first, keys)
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLL for (int vec4 = 0; vec4 < DEPTH; vec4++) {
      float4 b[ITEM_KEYS];
      UNROLL for (int lane = 0; lane < ITEM_KEYS; lane++) b[lane] = k_tile[(member + lane * TEAM) * PITCH + vec4];
      EACH_QUERY {
        const float4 a = q_tile[(own + i) * PITCH + vec4];
#define MULTIPLY(s) dots[i] = mad((float4)a.s, (float4)(b[0].s, b[1].s, b[2].s, b[3].s), dots[i]);
        MULTIPLY(s0) MULTIPLY(s1) MULTIPLY(s2) MULTIPLY(s3)
      }
    }
    EACH_QUERY {
      scores[i] = own_keys < keys ? scores[i] + factor * dots[i] : (float4)-INFINITY;
      shares[(own + i) * TEAM + member] = fmax(fmax(scores[i].s0, scores[i].s1), fmax(scores[i].s2, scores[i].s3));
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    EACH_QUERY {
      const float former = tops[i];
      UNROLL for (int other = 0; other < TEAM; other++) tops[i] = fmax(tops[i], shares[(own + i) * TEAM + other]);
      const float base = tops[i] == -INFINITY ? 0.0f : tops[i], fading = exp(former - base);
      const float4 weights = exp(scores[i] - base);
      k_tile[(own + i) * TEAM + member] = weights;
      totals[i] = totals[i] * fading + lane_sum(weights);
      UNROLL for (int j = 0; j < ITEM_VEC4S; j++) sums[i][j] *= fading;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLL for (int other = 0; other < TEAM; other++)
      UNROLL for (int j = 0; j < ITEM_VEC4S; j++) {
        float4 b[ITEM_KEYS];
        UNROLL for (int lane = 0; lane < ITEM_KEYS; lane++)
          b[lane] = v_tile[(other + lane * TEAM) * WIDTH + min(member + j * TEAM, WIDTH - 1)];
        EACH_QUERY {
          const float4 a = k_tile[(own + i) * TEAM + other];
          sums[i][j] = sums[i][j] + a.s0 * b[0] + a.s1 * b[1] + a.s2 * b[2] + a.s3 * b[3];
        }
      }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  EACH_QUERY shares[(own + i) * TEAM + member] = totals[i];
  barrier(CLK_LOCAL_MEM_FENCE);
  EACH_QUERY {
    const int query = first_query + own + i;
    float total = 0.0f;
    UNROLL for (int other = 0; other < TEAM; other++) total += shares[(own + i) * TEAM + other];
    UNROLL for (int j = 0; j < ITEM_VEC4S; j++)
      if (query < queries && member + j * TEAM < WIDTH)
        write_vec4(y, y_at + at.s3 + query * y_pitch + 4 * (member + j * TEAM),
                   zero_nans && !(total > 0.0f) ? (float4)0.0f : sums[i][j] / total);
  }
}
