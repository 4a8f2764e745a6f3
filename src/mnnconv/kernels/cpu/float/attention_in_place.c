/* Attention for a few queries, as in decoding. Memory bounds it, so keys and values are read once, where they lie:
   `k_row` and `v_column` must be 1.

   The keys are cut into segments, so that threads can share a few heads evenly. Each segment has a softmax of its own,
   and `join_segments` weighs those against each other. */
#include "attention.h"
#include "softmax.h"

/* Keys are read from each quarter of a segment in turn, as a core reads several streams faster than one. */
#define STREAMS 4
#define PREFETCH_BYTES 1024

/* `partial` is [entry][segment][query][2 + width]: the highest score, the sum of exp(score - highest), and the values
   under those weights. An item is a segment of a batch entry.
   Scratch: for each query the scores of a segment, then for each its values; both rounded up to LANES. */
KERNEL(attend_segments, heads operands; isize segments; float *partial;);

/* An item is a batch entry. */
KERNEL(join_segments, heads operands; isize segments; const float *partial;);

/* Row `i` of each of the streams of `length` rows. The last of the `count` rows stands in for any after it. */
INLINE void next_rows(const float *rows[STREAMS], const float *start, isize stride, isize columns, isize count,
                      isize length, isize i) {
  UNROLL for (int s = 0; s < STREAMS; s++) rows[s] = start + imin(s * length + i, count - 1) * stride;
  for (isize column = 0; column < columns; column += CACHE_LINE / 4)
    UNROLL for (int s = 0; s < STREAMS; s++) __builtin_prefetch((const char *)(rows[s] + column) + PREFETCH_BYTES);
}

/* As in a transposition, but the halves are added: the lanes of `a` and `b` then alternate. */
INLINE vf vzip_sum(vf a, vf b) { return vzip_low(a, b) + vzip_high(a, b); }

INLINE void add_products(vf sums[STREAMS], const float *q, const float *const k[STREAMS], isize first, isize n) {
  const vf part = vload_n(q + first, n);
  UNROLL for (int s = 0; s < STREAMS; s++) sums[s] += part * vload_n(k[s] + first, n);
}

static void score_segment(const heads *p, const float *q, const float *k, isize count, float *scores, isize pitch) {
  const isize length = ceil_div(count, STREAMS), depth = p->depth;
  for (isize i = 0; i < length; i++) {
    const float *keys[STREAMS];
    next_rows(keys, k, p->k_column, depth, count, length, i);
    for (isize query = 0; query < p->queries; query++) {
      vf sums[STREAMS] = {0};
      isize first = 0;
      for (; first + LANES <= depth; first += LANES) add_products(sums, q + query * p->q_row, keys, first, LANES);
      if (first < depth) add_products(sums, q + query * p->q_row, keys, first, depth - first);
      vf totals = vzip_sum(vzip_sum(sums[0], sums[2]), vzip_sum(sums[1], sums[3]));
      UNROLL for (int width = LANES; width > STREAMS; width /= 2) totals = vzip_sum(totals, totals);
      UNROLL for (int s = 0; s < STREAMS; s++) scores[query * pitch + s * length + i] = totals[s * LANES / STREAMS];
    }
  }
}

INLINE void add_values(float *y, const vf weights[STREAMS], const float *const v[STREAMS], isize first, isize n) {
  vf sum = vsplat(0);
  UNROLL for (int s = 0; s < STREAMS; s++) sum += weights[s] * vload_n(v[s] + first, n);
  vstore(y + first, vload(y + first) + sum);
}

/* Adds the weighted values to `sums`, whose rows are whole vectors. */
static void mix_segment(const heads *p, const float *scores, isize pitch, const float *v, isize count, float *sums) {
  const isize length = ceil_div(count, STREAMS), width = p->width, queries = p->queries;
  for (isize i = 0; i < length; i++) {
    const float *values[STREAMS];
    next_rows(values, v, p->v_row, width, count, length, i);
    for (isize query = 0; query < queries; query++) {
      float *y = sums + query * round_up(width, LANES);
      vf weights[STREAMS];
      UNROLL for (int s = 0; s < STREAMS; s++) weights[s] = vsplat(scores[query * pitch + s * length + i]);
      isize first = 0;
      for (; first + LANES <= width; first += LANES) add_values(y, weights, values, first, LANES);
      if (first < width) add_values(y, weights, values, first, width - first);
    }
  }
}

static void attend_segments(const attend_segments_arguments *arguments, isize begin, isize end, worker *self) {
  const heads *p = &arguments->operands;
  const isize length = round_up(ceil_div(p->keys, arguments->segments), LANES), width = round_up(p->width, LANES);
  float *scores = self->scratch, *sums = scores + p->queries * length;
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
      memset(row + seen, 0, (size_t)(length - seen) * sizeof(float));
    }
    memset(sums, 0, (size_t)(p->queries * width) * sizeof(float));
    mix_segment(p, scores, length, h.v + first * p->v_row, count, sums);
    for (isize query = 0; query < p->queries; query++)
      memcpy(partial + query * (2 + p->width) + 2, sums + query * width, (size_t)p->width * sizeof(float));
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
