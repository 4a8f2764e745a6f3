/* Attention for a few queries, as in decoding. Memory bounds it, so keys and values are read once, where they lie:
   `k_row` and `v_column` must be 1.

   The keys are cut into segments, so that threads can share a few heads evenly. Each segment has a softmax of its own,
   and `join_segments` weighs those against each other. */
#include "attention.h"
#include "softmax.h"

#define GROUP 16        /* keys, which all queries read before the next ones; a multiple of LANES */
#define PREFETCH_KEYS 16
#define MIX_VECTORS 4

/* `partial` is [entry][segment][query][2 + width]: the highest score, the sum of exp(score - highest), and the values
   under those weights. An item is a segment of a batch entry.
   Scratch: the scores of a segment, in rows of ceil_div(keys, segments) rounded up to GROUP. */
KERNEL(attend_segments, heads operands; isize segments; float *partial;);

/* An item is a batch entry. */
KERNEL(join_segments, heads operands; isize segments; const float *partial;);

/* One query's share of a later group, so that memory is kept busy while each query computes. */
INLINE void prefetch_share(const float *group, isize stride, isize length, isize query, isize queries) {
  for (isize key = PREFETCH_KEYS + query; key < PREFETCH_KEYS + GROUP; key += queries)
    for (isize i = 0; i < length; i += CACHE_LINE / 4)
      __builtin_prefetch((const void *)((uintptr_t)group + (uintptr_t)(key * stride + i) * sizeof(float)), 0, 2);
}

/* The products of `q` with LANES keys, where the last of `count` stands in for those after it. */
INLINE vf score(const float *q, const float *k, isize stride, isize depth, isize count) {
  vf sums[LANES] = {0};
  for (isize i = 0; i < depth; i += LANES) {
    const vf part = vload_n(q + i, depth - i);
    const float *key = k + i;
    if (count >= LANES && depth - i >= LANES) {
      UNROLL for (int j = 0; j < LANES; j++) {
        sums[j] += part * vload(key);
        STEP(key, stride);
      }
    } else {
      UNROLL for (int j = 0; j < LANES; j++) sums[j] += part * vload_n(key + imin(j, count - 1) * stride, depth - i);
    }
  }
  /* As a transposition, but each round adds the halves, and so leaves half as many vectors. */
  UNROLL for (int left = LANES / 2; left; left /= 2)
    UNROLL for (int j = 0; j < left; j++) sums[j] = vzip_low(sums[j], sums[j + left]) + vzip_high(sums[j], sums[j + left]);
  return sums[0];
}

/* Adds `count` weighted values to up to MIX_VECTORS vectors of `y`. */
INLINE void mix(const float *weights, const float *v, isize stride, isize count, float *y, isize columns) {
  vf sums[MIX_VECTORS] = {0};
  for (isize key = 0; key < count; key++, v += stride)
    UNROLL for (int j = 0; j < MIX_VECTORS; j++)
      if (j * LANES < columns) sums[j] += weights[key] * vload_n(v + j * LANES, columns - j * LANES);
  UNROLL for (int j = 0; j < MIX_VECTORS; j++) {
    const isize n = columns - j * LANES;
    if (n > 0) vstore_n(y + j * LANES, vload_n(y + j * LANES, n) + sums[j], n);
  }
}

static void score_segment(const heads *p, const float *q, const float *k, isize count, float *scores, isize pitch) {
  for (isize key = 0; key < count; key += GROUP)
    for (isize query = 0; query < p->queries; query++) {
      prefetch_share(k + key * p->k_column, p->k_column, p->depth, query, p->queries);
      for (isize j = key; j < imin(key + GROUP, count); j += LANES)
        vstore(scores + query * pitch + j,
               score(q + query * p->q_row, k + j * p->k_column, p->k_column, p->depth, count - j));
    }
}

static void mix_segment(const heads *p, const float *scores, isize pitch, const float *v, isize count, float *partial) {
  for (isize key = 0; key < count; key += GROUP)
    for (isize query = 0; query < p->queries; query++) {
      const float *weights = scores + query * pitch + key, *values = v + key * p->v_row;
      float *y = partial + query * (2 + p->width) + 2;
      const isize keys = imin(GROUP, count - key);
      prefetch_share(values, p->v_row, p->width, query, p->queries);
      isize i = 0;
      for (; i + MIX_VECTORS * LANES <= p->width; i += MIX_VECTORS * LANES)
        mix(weights, values + i, p->v_row, keys, y + i, MIX_VECTORS * LANES);
      if (i < p->width) mix(weights, values + i, p->v_row, keys, y + i, p->width - i);
    }
}

static void attend_segments(const attend_segments_arguments *arguments, isize begin, isize end, worker *self) {
  const heads *p = &arguments->operands;
  const isize length = round_up(ceil_div(p->keys, arguments->segments), GROUP);
  float *scores = self->scratch;
  for (isize item = begin; item < end; item++) {
    const head h = head_at(p, item / arguments->segments);
    const isize first = imin(item % arguments->segments * length, p->keys), count = imin(length, p->keys - first);
    float *partial = arguments->partial + item * p->queries * (2 + p->width);
    score_segment(p, h.q, h.k + first * p->k_column, count, scores, length);
    for (isize query = 0; query < p->queries; query++) {
      float *row = scores + query * length, *result = partial + query * (2 + p->width);
      const isize seen = imin(imax(0, visible_keys(p, query) - first), count);
      result[0] = scale_row(row, p->scale, h.mask ? h.mask + query * p->mask_row + first : NULL, row, seen);
      result[1] = exponentiate_row(row, result[0] == -INFINITY ? 0 : result[0], seen);
      memset(row + seen, 0, (size_t)(count - seen) * sizeof(float));
      memset(result + 2, 0, (size_t)p->width * sizeof(float));
    }
    mix_segment(p, scores, length, h.v + first * p->v_row, count, partial);
  }
}

static void join_segments(const join_segments_arguments *arguments, isize begin, isize end, worker *self) {
  const heads *p = &arguments->operands;
  const isize segments = arguments->segments, stride = p->queries * (2 + p->width);
  for (isize entry = begin; entry < end; entry++)
    for (isize query = 0; query < p->queries; query++) {
      const float *partial = arguments->partial + entry * segments * stride + query * (2 + p->width);
      float *y = head_at(p, entry).y + query * p->y_row, peak = -INFINITY, sum = 0;
      for (isize s = 0; s < segments; s++) peak = fmaxf(peak, partial[s * stride]);
      memset(y, 0, (size_t)p->width * sizeof(float));
      for (isize s = 0; s < segments; s++, partial += stride) {
        const float weight = expf(partial[0] - peak);
        sum += weight * partial[1];
        for (isize i = 0; i < p->width; i++) y[i] += weight * partial[2 + i];
      }
      if (p->zero_nans && isnan(sum)) memset(y, 0, (size_t)p->width * sizeof(float));
      else multiply_row(y, 1.0f / sum, p->width);
    }
}
