/* Floats to halves: the weights at load, and the input of a product just before it is multiplied. */
#include "halves.h"
#include "product.h"

/* Converts `w`, and any like matrices of floats after it, to halves at `y`. An item is one panel of one matrix. */
KERNEL(narrow, matrix w; float *y;);

static void narrow(const narrow_arguments *p, isize begin, isize end, worker *self) {
  const matrix *w = &p->w;
  const isize panels = ceil_div(w->columns, w->panel);
  for (isize item = begin; item < end; item++) {
    const isize column = item % panels * w->panel, before = item / panels * round_up(w->columns, LANES) + column;
    narrow_panel(w->data + before * w->depth, p->y + before * half_height(w->depth), w->depth, panel_width(w, column));
  }
}

/* The units follow the finite numbers, as a causal product may stop short of the others. They are written last,
   because `y` may be `x`. */
INLINE void narrow_vectors(const float *x, float *y, isize depth, int vectors) {
  const isize width = vectors * LANES;
  vf largest[PANEL_VECTORS] = {0}, factors[PANEL_VECTORS];
  for (isize k = 0; SCALED && k < depth; k++)
    for (int n = 0; n < vectors; n++) {
      const vf size = vabs(vload(x + k * width + n * LANES));
      largest[n] = vselect((size > largest[n]) & (size < INFINITY), size, largest[n]);
    }
  for (int n = 0; n < vectors; n++) factors[n] = 1.0f / vunit(largest[n]);
  for (isize k = 0; k < depth; k += 2) {
    vf upper[PANEL_VECTORS], lower[PANEL_VECTORS];
    UNROLL for (int n = 0; n < vectors; n++) {
      upper[n] = vload(x + k * width + n * LANES) * factors[n];
      lower[n] = k + 1 < depth ? vload(x + (k + 1) * width + n * LANES) * factors[n] : vsplat(0);
    }
    UNROLL for (int n = 0; n < vectors; n++)
      vstore(y + (1 + k / 2) * width + n * LANES, arrange_pairs(upper, lower, n, vectors));
  }
  for (int n = 0; n < vectors; n++) vstore(y + n * LANES, vunit(largest[n]));
}

void narrow_panel(const float *x, float *y, isize depth, isize width) {
  UNROLL for (int vectors = 1; vectors <= PANEL_VECTORS; vectors++)
    if (width == vectors * LANES) narrow_vectors(x, y, depth, vectors);
}

/* A row of the input is runs of adjacent floats, all of one length. */
static isize run_length(const product *p) {
  if (!p->depth_offsets) return p->w.depth;
  isize length = 1;
  while (length < p->w.depth && p->depth_offsets[length] == p->depth_offsets[0] + length) length++;
  return length;
}

INLINE const float *run_at(const product *p, const float *row, isize k) {
  return p->depth_offsets ? row + p->depth_offsets[k] : row;
}

static float row_unit(const product *p, const float *row, isize run) {
  vf largest[2] = {0};
  for (isize k = 0; k < p->w.depth; k += run) {
    const float *x = run_at(p, row, k);
    isize i = 0;
    for (; i + 2 * LANES <= run; i += 2 * LANES)
      UNROLL for (int j = 0; j < 2; j++) largest[j] = vabove(largest[j], vabs(vload(x + i + j * LANES)));
    for (; i < run; i += LANES) largest[0] = vabove(largest[0], vabs(vload_n(x + i, run - i)));
  }
  return vunit(vsplat(vfold(vabove, vabove(largest[0], largest[1]))))[0];
}

/* Whole vectors are written, with zeros after the run. The next run overwrites those, or they complete the last
   pair. */
INLINE void narrow_run(const float *x, isize run, float factor, int16_t *y) {
  isize i = 0;
  for (; i + 2 * LANES <= run; i += 2 * LANES) {
    const vh halves = vnarrow(vload(x + i) * factor, vload(x + i + LANES) * factor);
    memcpy(y + i, &halves, sizeof halves);
  }
  if (i == run) return;
  const vf second = i + LANES < run ? vload_n(x + i + LANES, run - i - LANES) : vsplat(0);
  const vh halves = vnarrow(vload_n(x + i, run - i) * factor, second * factor);
  memcpy(y + i, &halves, sizeof halves);
}

INLINE void narrow_runs(const product *p, isize run) {
  for (isize m = 0; m < p->rows; m++) {
    const float *row = input_row(p, m);
    float *y = staged_row(p, m);
    const float unit = SCALED ? y[-1] = row_unit(p, row, run) : 1;
    if (!p->depth_offsets) narrow_run(row, run, 1.0f / unit, (int16_t *)y);
    else
      for (isize k = 0; k < p->w.depth; k += run) narrow_run(run_at(p, row, k), run, 1.0f / unit, (int16_t *)y + k);
  }
}

/* The usual case has a loop of its own, as short rows would spend most of their time on the branches. */
void narrow_rows(const product *given) {
  const product p = *given; /* a copy, which no store can alias */
  if (!p.row_offsets && !p.depth_offsets) narrow_runs(&p, p.w.depth);
  else narrow_runs(&p, run_length(&p));
}

#define TYPES(F) F(matrix)
#define KERNELS(F) F(narrow)
KERNEL_TABLE(TYPES, KERNELS);
