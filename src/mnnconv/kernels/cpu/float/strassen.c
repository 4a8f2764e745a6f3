/* One level of Strassen's method, in Winograd's form: seven products of half-size matrices in place of eight.

     S1 = A21 + A22   S2 = S1 - A11   S3 = A11 - A21   S4 = A12 - S2
     T1 = B12 - B11   T2 = B22 - T1   T3 = B22 - B12   T4 = B21 - T2     (made at load)

     U = A11 B11      C11 = U + A12 B21
     U = U + S2 T2
     V = U + S3 T3    C21 = V + A22 T4
     W = U + S1 T1    C12 = W + S4 B22     C22 = V + W - U

   In this order all but the last of the sums of products are made by a product as it stores its result. */
#include "copy.h"
#include "gemm.h"

#define PRODUCTS 7

/* `w` describes one of the weights' factors. For each `group` columns, which are whole panels, it holds all seven in
   the order of their use. So a factor of the input, once it is in the cache, serves several panels.
   An item is one group of one block of rows. The first half of a block is paired with its second.
   Scratch: S1 to S4, each of `input_pitch` floats with rows `row_pitch` apart; then U, V and W, each of `output_pitch`
   with rows `sum_pitch` apart. */
KERNEL(strassen,
  const float *x; isize x_stride; matrix w; float *y; isize y_stride; epilogue post;
  isize rows, blocks, group, row_pitch, sum_pitch, input_pitch, output_pitch;
);

/* Makes the factors of the weights `x`, laid out as `w` and `group` describe. `padded` is as for `pack`.
   An item is a panel. */
KERNEL(factorize, const float *x; isize row_stride, column_stride; matrix w; isize padded, group; float *y;);

static void factorize(const factorize_arguments *p, isize begin, isize end, worker *self) {
  const matrix *w = &p->w;
  for (isize column = begin * w->panel; column < end * w->panel; column += w->panel) {
    const isize width = imin(w->panel, p->padded - column), size = w->depth * width;
    const isize down = w->depth * p->row_stride, right = w->columns * p->column_stride;
    const plane quarter = {w->depth, imin(width, w->columns - column), p->row_stride, p->column_stride, width, 1};
    const float *x = p->x + column * p->column_stride;
    const isize first = column - column % p->group;
    const isize apart = w->depth * imin(p->group, p->padded - first);
    float *b11 = p->y + (first * PRODUCTS + column - first) * w->depth, *b21 = b11 + apart, *t2 = b21 + apart;
    float *t3 = t2 + apart, *t4 = t3 + apart, *t1 = t4 + apart, *b22 = t1 + apart;
    copy_plane(quarter, x, b11);
    copy_plane(quarter, x + down, b21);
    copy_plane(quarter, x + right, t1);
    copy_plane(quarter, x + down + right, b22);
    for (isize i = 0; i < size; i += LANES) {
      const isize n = size - i;
      const vf b12 = vload_n(t1 + i, n), last = vload_n(b22 + i, n);
      const vf first_factor = b12 - vload_n(b11 + i, n), second_factor = last - first_factor;
      vstore_n(t1 + i, first_factor, n);
      vstore_n(t2 + i, second_factor, n);
      vstore_n(t3 + i, last - b12, n);
      vstore_n(t4 + i, vload_n(b21 + i, n) - second_factor, n);
    }
  }
}

/* Row `first + i` is paired with row `first + count + i` for i < `paired`, and with zeros from there on. */
typedef struct {
  isize first, count, paired;
} row_pairs;

/* Makes S1 to S4, and returns whether the rows are finite. */
static bool sum_input(const strassen_arguments *p, row_pairs rows, float *sums) {
  const isize half = p->w.depth, pitch = p->input_pitch;
  vf total = vsplat(0);
  for (isize i = 0; i < rows.count; i++, sums += p->row_pitch) {
    const float *upper = p->x + (rows.first + i) * p->x_stride, *lower = upper + rows.count * p->x_stride;
    for (isize k = 0; k < half; k += LANES) {
      const vf a11 = vload_n(upper + k, half - k), a12 = vload_n(upper + half + k, half - k);
      const vf a21 = i < rows.paired ? vload_n(lower + k, half - k) : vsplat(0);
      const vf a22 = i < rows.paired ? vload_n(lower + half + k, half - k) : vsplat(0);
      const vf s1 = a21 + a22, s2 = s1 - a11, s4 = a12 - s2;
      vstore(sums + k, s1);
      vstore(sums + pitch + k, s2);
      vstore(sums + 2 * pitch + k, a11 - a21);
      vstore(sums + 3 * pitch + k, s4);
      total += s4;
    }
  }
  return isfinite(vfold(vadd, total));
}

typedef struct {
  const float *data;
  isize stride;
} factor;

/* A matrix that receives a result, and what is done to the result first. */
typedef struct {
  float *data;
  isize stride, rows;
  epilogue post;
} target;

static target quarter(const strassen_arguments *p, isize row, isize rows, isize column) {
  const epilogue post = epilogue_from(&p->post, column, row * p->post.residual_stride + column);
  return (target){p->y + row * p->y_stride + column, p->y_stride, rows, post};
}

/* to = start + a * w, which then moves on to the next factor. */
static void accumulate(const target *to, const target *start, factor a, matrix *w) {
  if (to->rows)
    multiply(&(product){
      .rows = to->rows, .a = a.data, .a_stride = a.stride, .w = *w, .y = to->data, .y_stride = to->stride,
      .start = start ? start->data : NULL, .start_stride = start ? start->stride : 0, .post = to->post,
    });
  w->data += w->depth * round_up(w->columns, LANES);
}

static void last_quarter(const target *to, const target *u, const target *v, const target *w, isize columns) {
  const epilogue post = to->post;
  for (isize row = 0; row < to->rows; row++)
    for (isize c = 0; c < columns; c += LANES) {
      const isize at = row * u->stride + c, n = columns - c;
      const vf sum = vload_n(v->data + at, n) + vload_n(w->data + at, n) - vload_n(u->data + at, n);
      finish(&post, sum, c, row * post.residual_stride + c, to->data + row * to->stride + c, n);
    }
  activate(&post, to->data, to->stride, to->rows, columns);
}

static void compute_group(const strassen_arguments *p, row_pairs rows, float *scratch, isize column) {
  matrix b = p->w;
  b.data += column * PRODUCTS * b.depth;
  b.columns = imin(p->group, b.columns - column);
  const float *upper = p->x + rows.first * p->x_stride;
  const factor a11 = {upper, p->x_stride}, a12 = {upper + b.depth, p->x_stride};
  const factor a22 = {a12.data + rows.count * p->x_stride, p->x_stride};
  factor s[1 + 4];
  for (int i = 1; i <= 4; i++, scratch += p->input_pitch) s[i] = (factor){scratch, p->row_pitch};
  const target u = {scratch, p->sum_pitch, rows.count, NO_EPILOGUE};
  const target v = {scratch + p->output_pitch, p->sum_pitch, rows.paired, NO_EPILOGUE};
  const target w = {scratch + 2 * p->output_pitch, p->sum_pitch, rows.count, NO_EPILOGUE};
  const isize lower = rows.first + rows.count, right = p->w.columns + column;
  const target c11 = quarter(p, rows.first, rows.count, column), c12 = quarter(p, rows.first, rows.count, right);
  const target c21 = quarter(p, lower, rows.paired, column), c22 = quarter(p, lower, rows.paired, right);

  accumulate(&u, NULL, a11, &b);
  accumulate(&c11, &u, a12, &b);
  accumulate(&u, &u, s[2], &b);
  accumulate(&v, &u, s[3], &b);
  accumulate(&c21, &v, a22, &b);
  accumulate(&w, &u, s[1], &b);
  accumulate(&c12, &w, s[4], &b);
  last_quarter(&c22, &u, &v, &w, b.columns);
}

/* `memo` is the block whose sums the scratch holds. A NaN or an infinity would spoil the row that its own is paired
   with, so a block that has one is computed in two halves without partners. */
static void strassen(const strassen_arguments *p, isize begin, isize end, worker *self) {
  const isize groups = ceil_div(p->w.columns, p->group);
  for (isize item = begin; item < end; item++) {
    const isize block = item / groups, column = item % groups * p->group;
    const isize first = p->rows * block / p->blocks, count = p->rows * (block + 1) / p->blocks - first;
    const row_pairs rows = {first, count - count / 2, count / 2};
    if (self->memo == block || sum_input(p, rows, self->scratch)) {
      self->memo = block;
      compute_group(p, rows, self->scratch, column);
      continue;
    }
    self->memo = -1;
    const row_pairs halves[] = {{first, rows.count, 0}, {first + rows.count, rows.paired, 0}};
    for (int i = 0; i < 2; i++) {
      sum_input(p, halves[i], self->scratch);
      compute_group(p, halves[i], self->scratch, column);
    }
  }
}
