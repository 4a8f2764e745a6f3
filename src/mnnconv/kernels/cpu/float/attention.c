/* y = softmax(q * k * scale + mask) * v, a block of queries at a time, so that the scores stay in the cache. */
#include "../loops.h"
#include "copy.h"
#include "gemm.h"
#include "softmax.h"

/* q is [queries][depth], k [depth][keys], v [keys][width]. An item is a block of queries of one batch entry.
   q, y and the mask, which may be NULL, have adjacent columns. With `zero_nans`, a query whose weights are NaN, as
   when all keys are masked, gets zeros for them. With `causal`, query i sees the keys up to i + keys - queries.
   Scratch: k packed, v packed, the scores of a block, each with its columns rounded up to LANES; a float per query. */
KERNEL(attention,
  isize queries, keys, depth, width, blocks, causal, zero_nans; float scale;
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
  float *packed_k = self->scratch, *packed_v = packed_k + p->depth * pitch;
  float *scores = packed_v + p->keys * round_up(p->width, LANES);
  const matrix k = {.data = packed_k, .depth = p->depth, .columns = p->keys, .panel = PANEL, .depth_block = p->depth};
  const matrix v = {.data = packed_v, .depth = p->keys, .columns = p->width, .panel = PANEL, .depth_block = p->keys};
  for (isize item = begin; item < end; item++) {
    const isize entry = item / p->blocks, block = item % p->blocks;
    const isize first = p->queries * block / p->blocks, rows = p->queries * (block + 1) / p->blocks - first;
    cursor at;
    seek(&at, &p->batch, entry);
    if (self->memo != entry) {
      pack(&k, packed_k, p->k + offset_of(&at, &p->batch, p->k_strides), p->k_row, p->k_column);
      pack(&v, packed_v, p->v + offset_of(&at, &p->batch, p->v_strides), p->v_row, p->v_column);
      self->memo = entry;
    }
    const float *q = p->q + offset_of(&at, &p->batch, p->q_strides) + first * p->q_row;
    const float *mask = p->mask ? p->mask + offset_of(&at, &p->batch, p->mask_strides) + first * p->mask_row : NULL;
    float *y = p->y + offset_of(&at, &p->batch, p->y_strides) + first * p->y_row, *factors = scores + rows * pitch;
    multiply_rows(rows, q, p->q_row, k, scores, pitch);
    weigh(p, scores, mask, first, rows, factors);
    multiply_rows(rows, scores, pitch, v, y, p->y_row);
    for (isize row = 0; row < rows; row++) multiply_row(y + row * p->y_row, factors[row], p->width);
  }
}
