/* What the attention kernels share: y = softmax(q * k * scale + mask) * v for each entry of a batch. */
#pragma once

#include "../loops.h"

/* q is [queries][depth], k [depth][keys], v [keys][width]. q, y and the mask, which may be NULL, have adjacent columns.
   With `zero_nans`, a query whose weights are NaN, as when all keys are masked, gets zeros for them.
   With `causal`, query i sees the keys up to i + keys - queries. */
RECORD(heads,
  isize queries, keys, depth, width, causal, zero_nans; float scale;
  const float *q, *k, *v, *mask; float *y; isize q_row, k_row, k_column, v_row, v_column, mask_row, y_row;
  nest batch; isize q_strides[MAX_RANK], k_strides[MAX_RANK], v_strides[MAX_RANK];
  isize mask_strides[MAX_RANK], y_strides[MAX_RANK];
);

typedef struct {
  const float *q, *k, *v, *mask;
  float *y;
} head;

INLINE head head_at(const heads *p, isize entry) {
  cursor at;
  seek(&at, &p->batch, entry);
  return (head){
    p->q + offset_of(&at, &p->batch, p->q_strides),
    p->k + offset_of(&at, &p->batch, p->k_strides),
    p->v + offset_of(&at, &p->batch, p->v_strides),
    p->mask ? p->mask + offset_of(&at, &p->batch, p->mask_strides) : NULL,
    p->y + offset_of(&at, &p->batch, p->y_strides),
  };
}

INLINE isize visible_keys(const heads *p, isize query) {
  return p->causal ? imax(0, query + 1 + p->keys - p->queries) : p->keys;
}
