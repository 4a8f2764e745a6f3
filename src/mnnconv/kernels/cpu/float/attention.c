/* Attention, a block of queries at a time, so that the scores stay in the cache. */
#include "../half/product.h"
#include "attention.h"
#include "copy.h"
#include "softmax.h"

/* An item is one of the `blocks` blocks of queries of one batch entry.
   Scratch: k packed, v packed and the scores of a block, each with its columns rounded up to LANES; then a float per
   query. If the products are `half`: from float number `room` on, a block's queries or weights as halves. */
KERNEL(attention, heads operands; isize blocks, half, room;);

/* A panel of halves takes the place of its floats. */
static void pack(const matrix *m, float *packed, const float *x, isize row_stride, isize column_stride) {
  for (isize first = 0; first < m->columns; first += m->panel) {
    const isize columns = imin(m->panel, m->columns - first);
    const plane part = {m->depth, columns, row_stride, column_stride, panel_width(m, first), 1};
    float *panel = packed + first * m->depth;
    copy_plane(part, x + first * column_stride, panel);
    if (IS_HALF(m)) narrow_panel(panel, panel, m->depth, part.y_row);
  }
}

/* y = a * w, with the first `depth` rows of `w` and the panels that hold its first `columns` columns. */
static void multiply_rows(isize rows, const float *a, isize a_stride, const matrix *w, isize depth, isize columns,
                          float *y, isize y_stride, float *staged) {
  for (isize first = 0; first < columns; first += w->panel) {
    const matrix panel = {
      .data = w->data + first * w->depth, .depth = depth, .columns = imin(w->panel, w->columns - first),
      .panel = w->panel, .depth_block = depth, .half = w->half,
    };
    multiply(&(product){
      .rows = rows, .a = a, .a_stride = a_stride, .w = panel, .y = y + first, .y_stride = y_stride, .post = NO_EPILOGUE,
      .staged = staged, .already_staged = first > 0,
    });
  }
}

/* The softmax of the queries from `first` on over `keys` keys, without the division by each row's sum. That is left in
   `factors`, as it costs less after the next product. Each pass goes over all rows, since one row's passes depend on
   each other. */
static void weigh(const heads *p, float *scores, const float *mask, isize first, isize rows, isize keys,
                  float *factors) {
  const isize pitch = round_up(p->keys, LANES);
  float *peaks = factors;
  for (isize i = 0; i < rows; i++) {
    float *row = scores + i * pitch;
    const float *mask_row = mask ? mask + (first + i) * p->mask_row : NULL;
    peaks[i] = scale_row(row, p->scale, mask_row, row, visible_keys(p, first + i));
  }
  for (isize i = 0; i < rows; i++)
    factors[i] = 1.0f / exponentiate_row(scores + i * pitch, peaks[i], visible_keys(p, first + i));
  for (isize i = 0; i < rows; i++) {
    isize kept = visible_keys(p, first + i);
    if (p->zero_nans && !isfinite(factors[i])) kept = 0, factors[i] = 0;
    if (kept < keys) memset(scores + i * pitch + kept, 0, (size_t)(keys - kept) * sizeof(float));
  }
}

/* Grouped heads have the same keys and values. */
static bool shares_keys(const heads *p, const head *h, isize entry) {
  const head other = head_at(p, entry);
  return other.k == h->k && other.v == h->v;
}

/* `memo` is a batch entry whose k and v the scratch holds. The keys that a whole block does not see are left out. */
static void attention(const attention_arguments *arguments, isize begin, isize end, worker *self) {
  const heads *p = &arguments->operands;
  const isize pitch = round_up(p->keys, LANES), blocks = arguments->blocks;
  float *packed_k = self->scratch, *packed_v = packed_k + p->depth * pitch;
  float *scores = packed_v + p->keys * round_up(p->width, LANES), *staged = packed_k + arguments->room;
  const bool half = arguments->half && p->keys > 1;
  const matrix k = {.data = packed_k, .depth = p->depth, .columns = p->keys, .panel = PANEL, .half = half};
  const matrix v = {.data = packed_v, .depth = p->keys, .columns = p->width, .panel = PANEL, .half = half};
  for (isize item = begin; item < end; item++) {
    const isize entry = item / blocks, block = item % blocks;
    const isize first = p->queries * block / blocks, rows = p->queries * (block + 1) / blocks - first;
    const isize keys = imax(1, visible_keys(p, first + rows - 1));
    const head h = head_at(p, entry);
    if (self->memo < 0 || !shares_keys(p, &h, self->memo)) {
      pack(&k, packed_k, h.k, p->k_row, p->k_column);
      pack(&v, packed_v, h.v, p->v_row, p->v_column);
      self->memo = entry;
    }
    float *y = h.y + first * p->y_row, *factors = scores + rows * pitch;
    multiply_rows(rows, h.q + first * p->q_row, p->q_row, &k, p->depth, keys, scores, pitch, staged);
    weigh(p, scores, h.mask, first, rows, keys, factors);
    multiply_rows(rows, scores, pitch, &v, keys, p->width, y, p->y_row, staged);
    for (isize row = 0; row < rows; row++) multiply_row(y + row * p->y_row, factors[row], p->width);
  }
}
