/* Loops whose depth is known only at run time. Dimensions are listed innermost first; strides count elements. */
#pragma once

#include "kernel.h"

#define MAX_RANK 10

RECORD(nest, isize rank, extent[MAX_RANK];);

typedef struct {
  isize index[MAX_RANK];
} cursor;

INLINE void seek(cursor *at, const nest *loops, isize position) {
  for (isize d = 0; d < loops->rank; d++) {
    at->index[d] = position % loops->extent[d];
    position /= loops->extent[d];
  }
}

INLINE void advance(cursor *at, const nest *loops) {
  for (isize d = 0; d < loops->rank && ++at->index[d] == loops->extent[d]; d++) at->index[d] = 0;
}

INLINE isize offset_of(const cursor *at, const nest *loops, const isize *strides) {
  isize offset = 0;
  for (isize d = 0; d < loops->rank; d++) offset += at->index[d] * strides[d];
  return offset;
}

/* The offsets of `count` rounds from `first` on, in a nest of rank one or more. */
INLINE void list_offsets(const nest *loops, const isize *strides, isize first, isize count, isize *offsets) {
  cursor at;
  seek(&at, loops, first);
  for (isize i = 0; i < count;) {
    const isize run = imin(count - i, loops->extent[0] - at.index[0]);
    const isize start = offset_of(&at, loops, strides), stride = strides[0];
    for (isize j = 0; j < run; j++) offsets[i++] = start + j * stride;
    at.index[0] += run - 1;
    advance(&at, loops);
  }
}

/* A nest of rank two or more, whose innermost dimensions (columns, rows) are cut into patches: one item each. */
RECORD(walk, nest loops; isize patch_columns, patch_rows;);

typedef struct {
  cursor corner;
  isize columns, rows;
} patch;

INLINE void find_patch(patch *found, const walk *w, isize item) {
  const isize *extent = w->loops.extent;
  const isize across = ceil_div(extent[0], w->patch_columns), down = ceil_div(extent[1], w->patch_rows);
  isize *index = found->corner.index;
  index[0] = item % across * w->patch_columns;
  index[1] = item / across % down * w->patch_rows;
  item /= across * down;
  for (isize d = 2; d < w->loops.rank; d++) {
    index[d] = item % extent[d];
    item /= extent[d];
  }
  found->columns = imin(w->patch_columns, extent[0] - index[0]);
  found->rows = imin(w->patch_rows, extent[1] - index[1]);
}

INLINE isize patch_offset(const patch *at, const walk *w, const isize *strides) {
  return offset_of(&at->corner, &w->loops, strides);
}
