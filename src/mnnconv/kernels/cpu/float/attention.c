/* y = softmax(q * k * scale + mask) * v, a block of queries at a time, so that the scores stay in the cache. */
#include "../loops.h"
#include "copy.h"
#include "gemm.h"
#include "softmax.h"

/* q is [queries][depth], k [depth][keys], v [keys][width]. An item is a block of queries of one batch entry.
   q, y and the mask, which may be NULL, have adjacent columns. With `zero_nans`, a query whose weights are NaN, as
   when all keys are masked, gets zeros for them. With `causal`, query i sees the keys up to i + keys - queries.
   With `in_place`, which suits a few queries, k and v are read where they lie: `k_row` and `v_column` must be 1.
   Scratch: unless `in_place`, k packed and v packed; then the scores of a block, each with its columns rounded up to
   LANES; and a float per query. */
KERNEL(attention,
  isize queries, keys, depth, width, blocks, causal, zero_nans, in_place; float scale;
  const float *q, *k, *v, *mask; float *y; isize q_row, k_row, k_column, v_row, v_column, mask_row, y_row;
  nest batch; isize q_strides[MAX_RANK], k_strides[MAX_RANK], v_strides[MAX_RANK];
  isize mask_strides[MAX_RANK], y_strides[MAX_RANK];
);

static void pack(const matrix *m, float *packed, const float *x, isize row_stride, isize column_stride) {
  for (isize first = 0; first < m->columns; first += m->panel) {
    const isize columns = imin(m->panel, m->columns - first);
    const plane part = {m->depth, columns, row_stride, column_stride, panel_width(m, first), 1};
    copy_plane(part, x + first * column_stride, packed + first * m->depth);
  }
}

static void multiply_rows(isize rows, const float *a, isize a_stride, matrix w, float *y, isize y_stride) {
  multiply(&(product){
    .rows = rows, .a = a, .a_stride = a_stride, .w = w, .y = y, .y_stride = y_stride, .post = NO_EPILOGUE,
  });
}

static void score_in_place(const attention_arguments *p, isize rows, const float *q, const float *k, float *scores) {
  const isize pitch = round_up(p->keys, LANES), depth = p->depth;
  for (isize key = 0; key < p->keys; key++, k += p->k_column)
    for (isize row = 0; row < rows; row++) {
      const float *query = q + row * p->q_row;
      vf sum = vsplat(0);
      isize i = 0;
      for (; i + LANES <= depth; i += LANES) sum += vload(query + i) * vload(k + i);
      if (i < depth) sum += vload_n(query + i, depth - i) * vload_n(k + i, depth - i);
      scores[row * pitch + key] = vfold(vadd, sum);
    }
}

/* Up to PANEL columns of one row of the result. */
INLINE void mix_in_place(const attention_arguments *p, const float *weights, const float *v, float *y, isize columns) {
  vf sums[PANEL_VECTORS] = {0};
  for (isize key = 0; key < p->keys; key++, v += p->v_row)
    UNROLL for (int j = 0; j < PANEL_VECTORS; j++)
      if (j * LANES < columns) sums[j] += weights[key] * vload_n(v + j * LANES, columns - j * LANES);
  UNROLL for (int j = 0; j < PANEL_VECTORS; j++)
    if (j * LANES < columns) vstore_n(y + j * LANES, sums[j], columns - j * LANES);
}

static void mix_rows_in_place(const attention_arguments *p, isize rows, const float *scores, const float *v, float *y) {
  const isize pitch = round_up(p->keys, LANES);
  for (isize first = 0; first < p->width; first += PANEL)
    for (isize row = 0; row < rows; row++) {
      const float *weights = scores + row * pitch;
      if (first + PANEL <= p->width) mix_in_place(p, weights, v + first, y + row * p->y_row + first, PANEL);
      else mix_in_place(p, weights, v + first, y + row * p->y_row + first, p->width - first);
    }
}

INLINE isize visible_keys(const attention_arguments *p, isize query) {
  return p->causal ? imax(0, query + 1 + p->keys - p->queries) : p->keys;
}

/* The softmax of the queries from `first` on, without the division by each row's sum. That is left in `factors`, as it
   costs less after the next product. Each pass goes over all rows, since one row's passes depend on each other. */
static void weigh(const attention_arguments *p, float *scores, const float *mask, isize first, isize rows,
                  float *factors) {
  const isize pitch = round_up(p->keys, LANES);
  float *peaks = factors;
  for (isize i = 0; i < rows; i++) {
    float *row = scores + i * pitch;
    peaks[i] = scale_row(row, p->scale, mask ? mask + i * p->mask_row : NULL, row, visible_keys(p, first + i));
  }
  for (isize i = 0; i < rows; i++)
    factors[i] = 1.0f / exponentiate_row(scores + i * pitch, peaks[i], visible_keys(p, first + i));
  for (isize i = 0; i < rows; i++) {
    isize kept = visible_keys(p, first + i);
    if (p->zero_nans && !isfinite(factors[i])) kept = 0, factors[i] = 0;
    if (kept < p->keys) memset(scores + i * pitch + kept, 0, (size_t)(p->keys - kept) * sizeof(float));
  }
}

/* `memo` is the batch entry whose k and v the scratch holds. */
static void attention(const attention_arguments *p, isize begin, isize end, worker *self) {
  const isize pitch = round_up(p->keys, LANES);
  float *packed_k = self->scratch, *packed_v = p->in_place ? packed_k : packed_k + p->depth * pitch;
  float *scores = p->in_place ? packed_k : packed_v + p->keys * round_up(p->width, LANES);
  const matrix k = {.data = packed_k, .depth = p->depth, .columns = p->keys, .panel = PANEL, .depth_block = p->depth};
  const matrix v = {.data = packed_v, .depth = p->keys, .columns = p->width, .panel = PANEL, .depth_block = p->keys};
  for (isize item = begin; item < end; item++) {
    const isize entry = item / p->blocks, block = item % p->blocks;
    const isize first = p->queries * block / p->blocks, rows = p->queries * (block + 1) / p->blocks - first;
    cursor at;
    seek(&at, &p->batch, entry);
    const float *keys = p->k + offset_of(&at, &p->batch, p->k_strides);
    const float *values = p->v + offset_of(&at, &p->batch, p->v_strides);
    if (!p->in_place && self->memo != entry) {
      pack(&k, packed_k, keys, p->k_row, p->k_column);
      pack(&v, packed_v, values, p->v_row, p->v_column);
      self->memo = entry;
    }
    const float *q = p->q + offset_of(&at, &p->batch, p->q_strides) + first * p->q_row;
    const float *mask = p->mask ? p->mask + offset_of(&at, &p->batch, p->mask_strides) + first * p->mask_row : NULL;
    float *y = p->y + offset_of(&at, &p->batch, p->y_strides) + first * p->y_row, *factors = scores + rows * pitch;
    if (p->in_place) score_in_place(p, rows, q, keys, scores);
    else multiply_rows(rows, q, p->q_row, k, scores, pitch);
    weigh(p, scores, mask, first, rows, factors);
    if (p->in_place) mix_rows_in_place(p, rows, scores, values, y);
    else multiply_rows(rows, scores, pitch, v, y, p->y_row);
    for (isize row = 0; row < rows; row++) multiply_row(y + row * p->y_row, factors[row], p->width);
  }
}
