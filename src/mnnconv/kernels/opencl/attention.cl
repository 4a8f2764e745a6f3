/* y = softmax(q @ k * factor + mask) @ v, with the scores in local memory only.

   Queries and keys have DEPTH vec4s, and values WIDTH. A work-group takes QUERIES queries, each with a team of TEAM
   items, and goes through the keys BLOCK at a time. Each query keeps its highest score so far, and its sums are
   scaled down whenever that rises. With `zero_nans`, a query that is wholly masked gives zeros. */

#define TEAM 16
#define ITEMS (QUERIES * TEAM)
#define ITEM_KEYS 4
#define BLOCK (ITEM_KEYS * TEAM)
#define ITEM_VEC4S ((WIDTH + TEAM - 1) / TEAM)
#define PITCH (DEPTH | 1) /* odd, so that keys fall in different banks */

INLINE float lane_sum(float4 x) { return (x.s0 + x.s1) + (x.s2 + x.s3); }

/* Rows from `first` on go to `tile`. Those from `count` on are zeros. */
#define FETCH(tile, pitch, rows, vec4s, x, at, x_pitch, first, count)                                   \
  UNROLL for (int i = 0; i < (rows * vec4s + ITEMS - 1) / ITEMS; i++) {                                 \
    const int row = (item + i * ITEMS) / vec4s, vec4 = (item + i * ITEMS) % vec4s;                      \
    const float4 cell = load_vec4(x, at + min(first + row, count - 1) * x_pitch + 4 * vec4);            \
    if (rows * vec4s % ITEMS == 0 || row < rows) tile[row * pitch + vec4] = first + row < count ? cell : 0.0f; \
  }

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void attend(
    int queries, int keys, float factor, int zero_nans, int8 batch,
    global const real *restrict q, int q_at, int8 q_strides, int q_pitch,
    global const real *restrict k, int k_at, int8 k_strides, int k_pitch,
    global const real *restrict v, int v_at, int8 v_strides, int v_pitch,
    global const real *restrict mask, int mask_at, int8 mask_strides, int mask_pitch, int mask_step,
    global real *y, int y_at, int8 y_strides, int y_pitch) {
  local float4 q_tile[QUERIES * PITCH], k_tile[BLOCK * PITCH], v_tile[BLOCK * WIDTH], weights[ITEMS];
  local float tops[ITEMS];
  const int item = get_local_id(0), member = item % TEAM, own = item / TEAM;
  const int first_query = get_group_id(0) * QUERIES, query = min(first_query + own, queries - 1);
  const int4 at = locate(get_group_id(1), batch, q_strides, k_strides, v_strides, y_strides);
  mask_at += locate(get_group_id(1), batch, mask_strides, 0, 0, 0).s0 + query * mask_pitch;
  FETCH(q_tile, PITCH, QUERIES, DEPTH, q, q_at + at.s0, q_pitch, first_query, queries)

  float top = -INFINITY, total = 0.0f;
  float4 sums[ITEM_VEC4S];
  UNROLL for (int j = 0; j < ITEM_VEC4S; j++) sums[j] = 0.0f;

  for (int first = 0; first < keys; first += BLOCK) {
    /* An item scores the keys `first + member + TEAM * lane`. */
    const int4 own_keys = first + member + TEAM * (int4)(0, 1, 2, 3), cells = mask_at + min(own_keys, keys - 1) * mask_step;
    float4 scores = 0.0f;
    if (mask)
      scores = (float4)(read_real(mask, cells.s0), read_real(mask, cells.s1), read_real(mask, cells.s2),
                        read_real(mask, cells.s3));
    FETCH(k_tile, PITCH, BLOCK, DEPTH, k, k_at + at.s1, k_pitch, first, keys)
    FETCH(v_tile, WIDTH, BLOCK, WIDTH, v, v_at + at.s2, v_pitch, first, keys)
    barrier(CLK_LOCAL_MEM_FENCE);

    float4 dots[ITEM_KEYS] = {0.0f, 0.0f, 0.0f, 0.0f};
    UNROLL for (int vec4 = 0; vec4 < DEPTH; vec4++)
      UNROLL for (int lane = 0; lane < ITEM_KEYS; lane++)
        dots[lane] = mad(q_tile[own * PITCH + vec4], k_tile[(member + lane * TEAM) * PITCH + vec4], dots[lane]);
    scores += factor * (float4)(lane_sum(dots[0]), lane_sum(dots[1]), lane_sum(dots[2]), lane_sum(dots[3]));
    scores = own_keys < keys ? scores : (float4)-INFINITY;
    tops[item] = fmax(fmax(scores.s0, scores.s1), fmax(scores.s2, scores.s3));
    barrier(CLK_LOCAL_MEM_FENCE);

    const float former = top;
    UNROLL for (int other = 0; other < TEAM; other++) top = fmax(top, tops[own * TEAM + other]);
    const float base = top == -INFINITY ? 0.0f : top, fading = exp(former - base);
    weights[item] = exp(scores - base);
    barrier(CLK_LOCAL_MEM_FENCE);

    total *= fading;
    UNROLL for (int j = 0; j < ITEM_VEC4S; j++) sums[j] *= fading;
    UNROLL for (int other = 0; other < TEAM; other++) {
      const float4 w = weights[own * TEAM + other];
      total += lane_sum(w);
      UNROLL for (int j = 0; j < ITEM_VEC4S; j++) {
        local const float4 *const values = v_tile + other * WIDTH + min(member + j * TEAM, WIDTH - 1);
        sums[j] += w.s0 * values[0] + w.s1 * values[TEAM * WIDTH] + w.s2 * values[2 * TEAM * WIDTH] +
                   w.s3 * values[3 * TEAM * WIDTH];
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  UNROLL for (int j = 0; j < ITEM_VEC4S; j++)
    if (first_query + own < queries && member + j * TEAM < WIDTH)
      write_vec4(y, y_at + at.s3 + query * y_pitch + 4 * (member + j * TEAM),
                 zero_nans && !(total > 0.0f) ? (float4)0.0f : sums[j] / total);
}
