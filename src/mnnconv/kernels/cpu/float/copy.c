/* Copies between any two strided views: transposes, slices, broadcasts, fills and the packing of weights. */
#include "copy.h"

#include "../loops.h"

/* Elements have `size` bytes, 4 or 1. */
KERNEL(copy, walk shape; isize size; const void *x; isize x_strides[MAX_RANK]; void *y; isize y_strides[MAX_RANK];);

INLINE void transpose_block(const float *x, isize x_stride, float *y, isize y_stride, isize rows, isize columns) {
  vf v[LANES];
  UNROLL for (int i = 0; i < LANES; i++) {
    v[i] = i < columns ? vload_n(x, rows) : vsplat(0);
    __builtin_prefetch(x + 2 * CACHE_LINE / sizeof(float));
    STEP(x, x_stride);
  }
  vtranspose(v);
  UNROLL for (int i = 0; i < LANES; i++) {
    if (i < rows) vstore_n(y, v[i], columns);
    STEP(y, y_stride);
  }
}

/* A plane whose rows are adjacent in `x` and whose columns are adjacent in `y`. */
static void transpose(plane p, const float *x, float *y) {
  for (isize row = 0; row < p.rows; row += LANES)
    for (isize column = 0; column < p.columns; column += LANES) {
      const isize rows = p.rows - row, columns = p.columns - column;
      const float *from = x + row + column * p.x_column;
      float *to = y + row * p.y_row + column;
      if (imin(rows, columns) >= LANES) transpose_block(from, p.x_column, to, p.y_row, LANES, LANES);
      else transpose_block(from, p.x_column, to, p.y_row, rows, columns);
    }
}

/* The transpose of two rows, as in a channel shuffle. */
static void interleave(const float *even, const float *odd, float *y, isize count) {
  for (isize i = 0; i < count; i += LANES) {
    const vf a = vload_n(even + i, count - i), b = vload_n(odd + i, count - i);
    const isize left = 2 * (count - i);
    vstore_n(y + 2 * i, vzip_low(a, b), left);
    if (left > LANES) vstore_n(y + 2 * i + LANES, vzip_high(a, b), left - LANES);
  }
}

INLINE void copy_elements(plane p, const char *x, char *y, isize size) {
  for (isize row = 0; row < p.rows; row++)
    for (isize column = 0; column < p.columns; column++)
      memcpy(y + (row * p.y_row + column * p.y_column) * size, x + (row * p.x_row + column * p.x_column) * size, size);
}

/* Integers pass through here too, so nothing does arithmetic on a value. */
void copy_plane(plane p, const float *x, float *y) {
  if (p.y_column == 1 && p.x_column == 1) {
    for (isize row = 0; row < p.rows; row++)
      for (isize c = 0; c < p.columns; c += LANES)
        vstore_n(y + row * p.y_row + c, vload_n(x + row * p.x_row + c, p.columns - c), p.columns - c);
  } else if (p.y_column == 1 && p.x_column == 0) {
    for (isize row = 0; row < p.rows; row++) {
      int32_t bits;
      memcpy(&bits, x + row * p.x_row, sizeof bits);
      for (isize c = 0; c < p.columns; c += LANES) vstore_n(y + row * p.y_row + c, (vf)((vi){0} + bits), p.columns - c);
    }
  } else if (p.y_column == 1 && p.x_row == 1 && p.columns == 2 && p.y_row == 2) {
    interleave(x, x + p.x_column, y, p.rows);
  } else if (p.y_column == 1 && p.x_row == 1 && imin(p.rows, p.columns) > LANES / 8) {
    transpose(p, x, y);
  } else {
    copy_elements(p, (const char *)x, (char *)y, 4);
  }
}

/* The compiler makes vectors of this. */
static void interleave_bytes(const char *restrict even, const char *restrict odd, char *restrict y, isize count) {
  for (isize i = 0; i < count; i++) y[2 * i] = even[i], y[2 * i + 1] = odd[i];
}

static void copy_bytes(plane p, const char *x, char *y) {
  if (p.y_column == 1 && p.x_column == 1)
    for (isize row = 0; row < p.rows; row++) memcpy(y + row * p.y_row, x + row * p.x_row, p.columns);
  else if (p.y_column == 1 && p.x_column == 0)
    for (isize row = 0; row < p.rows; row++) memset(y + row * p.y_row, x[row * p.x_row], p.columns);
  else if (p.y_column == 1 && p.x_row == 1 && p.columns == 2 && p.y_row == 2)
    interleave_bytes(x, x + p.x_column, y, p.rows);
  else copy_elements(p, x, y, 1);
}

static void copy(const copy_arguments *p, isize begin, isize end, worker *self) {
  for (isize item = begin; item < end; item++) {
    patch at;
    find_patch(&at, &p->shape, item);
    const plane part = {at.rows, at.columns, p->x_strides[1], p->x_strides[0], p->y_strides[1], p->y_strides[0]};
    const isize from = patch_offset(&at, &p->shape, p->x_strides), to = patch_offset(&at, &p->shape, p->y_strides);
    if (p->size == 4) copy_plane(part, (const float *)p->x + from, (float *)p->y + to);
    else copy_bytes(part, (const char *)p->x + from, (char *)p->y + to);
  }
}

/* Packs matrices into the panels that `matrix` in gemm.h describes. `rows` runs over the rows of all the matrices: its
   strides lead through `x`, through the rows of a panel, and from matrix to matrix in `y`.
   `padded` is the columns in whole vectors of the processor that is to multiply, which need not be this one.
   An item is the innermost loop of `rows` for one panel; the panels are outermost. */
KERNEL(pack,
  const float *x; float *y; isize depth, columns, padded, panel, column_stride, items_per_panel;
  nest rows; isize x_strides[MAX_RANK], row_strides[MAX_RANK], matrix_strides[MAX_RANK];
);

static void pack(const pack_arguments *p, isize begin, isize end, worker *self) {
  for (isize item = begin; item < end; item++) {
    const isize first = item / p->items_per_panel * p->panel, columns = imin(p->panel, p->columns - first);
    const isize width = imin(p->panel, p->padded - first), y_row = p->row_strides[0] * width + p->matrix_strides[0];
    cursor at;
    seek(&at, &p->rows, item % p->items_per_panel * p->rows.extent[0]);
    const isize row = offset_of(&at, &p->rows, p->row_strides);
    copy_plane((plane){p->rows.extent[0], columns, p->x_strides[0], p->column_stride, y_row, 1},
               p->x + offset_of(&at, &p->rows, p->x_strides) + first * p->column_stride,
               p->y + offset_of(&at, &p->rows, p->matrix_strides) + first * p->depth + row * width);
  }
}
