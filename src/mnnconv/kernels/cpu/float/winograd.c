/* Winograd convolution: y = At [(G w Gt) . (Bt x B)] A, tile by tile.

   The transforms come from Python's generator. It interpolates at 0, at pairs of points +p and -p, and at infinity, in
   that order. A pair shares its work: the even and odd halves of a polynomial are evaluated once, then added and
   subtracted. */
#include "winograd.h"

#include "../window.h"
#include "gemm.h"

/* An item is one panel of one block of tiles. For each panel, `w` holds a [depth][width] matrix per position in the
   tile. There are at least LANES input channels, and `zeros` is a pixel of them. A residual is spaced like `y_spacing`
   by `residual_spacing`.
   Scratch: per position, `input_pitch` floats of transformed input; then per position `output_pitch` floats of sums;
   then per position the transformed input as halves, if the weights are. */
KERNEL(winograd,
  const float *x, *zeros; spacing x_spacing; winograd_axis down, across; matrix w;
  float *y; spacing y_spacing, residual_spacing; epilogue post;
  isize tiles, blocks, row_pitch, input_pitch, output_pitch;
);

/* coefficients[0] * d[0] + coefficients[1] * d[2] + ... + d[2 * degree] */
INLINE vf alternate_sum(const vf *d, const float *coefficients, int degree) {
  vf sum = d[2 * degree];
  UNROLL for (int i = 0; i < degree; i++) sum += coefficients[i] * d[2 * i];
  return sum;
}

INLINE void transform_input(const vf *d, vf *v, const winograd_axis *axis, int tile) {
  if (tile == 1) {
    v[0] = d[0];
    return;
  }
  const int pairs = tile / 2 - 1;
  v[0] = alternate_sum(d, axis->outer, pairs);
  v[tile - 1] = alternate_sum(d + 1, axis->outer, pairs);
  UNROLL for (int j = 0; j < pairs; j++) {
    const vf odd = alternate_sum(d + 1, axis->inner + j * MAX_PAIRS, pairs - 1);
    const vf even = alternate_sum(d + 2, axis->inner + j * MAX_PAIRS, pairs - 1);
    v[1 + 2 * j] = even + axis->powers[MAX_PAIRS + j] * odd;
    v[2 + 2 * j] = even - axis->powers[MAX_PAIRS + j] * odd;
  }
}

/* Output i of a line of products. The compiler shares the sums and differences between the outputs. */
INLINE vf transform_output(const vf *m, int i, const winograd_axis *axis, int tile) {
  if (tile == 1) return m[0];
  vf y = i == 0 ? m[0] : i == axis->step - 1 ? m[tile - 1] : vsplat(0);
  UNROLL for (int j = 0; j < tile / 2 - 1; j++) {
    const vf pair = i % 2 ? m[1 + 2 * j] - m[2 + 2 * j] : m[1 + 2 * j] + m[2 + 2 * j];
    y += i == 0 ? pair : axis->powers[i * MAX_PAIRS + j] * pair;
  }
  return y;
}

typedef struct {
  isize image, line, column;
} corner;

static corner corner_of(const winograd_arguments *p, isize tile) {
  const isize across = ceil_div(p->across.output, p->across.step), down = ceil_div(p->down.output, p->down.step);
  return (corner){tile / across / down, tile / across % down * p->down.step, tile % across * p->across.step};
}

INLINE isize offset_at(const spacing *s, isize image, isize line, isize column) {
  return image * s->image + line * s->line + column * s->pixel;
}

/* The last vector of channels overlaps the one before, so that every load is whole. */
INLINE void load_tile(const winograd_arguments *p, corner at, float *v, int height, int width) {
  const float *pixels[MAX_TILE][MAX_TILE];
  for (int i = 0; i < height; i++)
    for (int j = 0; j < width; j++) {
      const isize line = at.line + i - p->down.pad, column = at.column + j - p->across.pad;
      const bool inside = (size_t)line < (size_t)p->down.input && (size_t)column < (size_t)p->across.input;
      pixels[i][j] = inside ? p->x + offset_at(&p->x_spacing, at.image, line, column) : p->zeros;
    }
  const winograd_axis down = p->down, across = p->across; /* copies, which no store can alias */
  const isize channels = p->w.depth, pitch = p->input_pitch;
  for (isize next = 0; next < channels; next += LANES) {
    const isize c = imin(next, channels - LANES);
    vf half[MAX_TILE][MAX_TILE], line[MAX_TILE], result[MAX_TILE];
    for (int i = 0; i < height; i++) {
      UNROLL for (int j = 0; j < width; j++) line[j] = vload(pixels[i][j] + c);
      transform_input(line, half[i], &across, width);
    }
    for (int j = 0; j < width; j++) {
      UNROLL for (int i = 0; i < height; i++) line[i] = half[i][j];
      transform_input(line, result, &down, height);
      UNROLL for (int i = 0; i < height; i++) vstore(v + (i * width + j) * pitch + c, result[i]);
    }
  }
}

INLINE void store_tile(const winograd_arguments *p, corner at, const float *m, isize channel, int height, int width) {
  const winograd_axis down = p->down, across = p->across;
  const spacing y_spacing = p->y_spacing, residual_spacing = p->residual_spacing;
  const isize lines = imin(down.step, down.output - at.line), columns = imin(across.step, across.output - at.column);
  const isize channels = imin(p->w.panel, p->w.columns - channel), pitch = p->output_pitch;
  const isize residual_corner = offset_at(&residual_spacing, at.image, at.line, at.column);
  const epilogue post = epilogue_from(&p->post, channel, residual_corner + channel);
  float *y = p->y + offset_at(&y_spacing, at.image, at.line, at.column) + channel;
  vf half[MAX_TILE][MAX_TILE], line[MAX_TILE];
  for (isize c = 0; c < channels; c += LANES) {
    for (int j = 0; j < width; j++) {
      UNROLL for (int i = 0; i < height; i++) line[i] = vload(m + (i * width + j) * pitch + c);
      UNROLL for (int i = 0; i < imax(1, height - 1); i++)
        if (i == 0 || i < lines) half[i][j] = transform_output(line, i, &down, height);
    }
    const vf bias = post.bias ? vload_n(post.bias + c, channels - c) : vsplat(0);
    for (isize i = 0; i < imin(lines, imax(1, height - 1)); i++) {
      UNROLL for (int j = 0; j < width; j++) line[j] = half[i][j];
      UNROLL for (int j = 0; j < imax(1, width - 1); j++) {
        if (j >= columns) continue;
        vf sum = transform_output(line, j, &across, width) + bias;
        if (post.residual) sum += vload_n(post.residual + offset_at(&residual_spacing, 0, i, j) + c, channels - c);
        vstore_n(y + offset_at(&y_spacing, 0, i, j) + c, vclip(sum, vsplat(post.low), vsplat(post.high)), channels - c);
      }
    }
  }
  for (isize i = 0; i < lines; i++) activate(&post, y + i * y_spacing.line, y_spacing.pixel, columns, channels);
}

typedef struct {
  isize height, width;
  void (*load)(const winograd_arguments *p, corner at, float *v);
  void (*store)(const winograd_arguments *p, corner at, const float *m, isize channel);
} tile_shape;

#define EACH_SHAPE(F) F(4, 4) F(6, 6) F(8, 8) F(1, 6) F(6, 1) F(1, 8) F(8, 1)
#define DEFINE_SHAPE(h, w)                                                                              \
  static void load_##h##_##w(const winograd_arguments *p, corner at, float *v) { load_tile(p, at, v, h, w); } \
  static void store_##h##_##w(const winograd_arguments *p, corner at, const float *m, isize channel) {  \
    store_tile(p, at, m, channel, h, w);                                                                \
  }
#define LIST_SHAPE(h, w) {h, w, load_##h##_##w, store_##h##_##w},
EACH_SHAPE(DEFINE_SHAPE)
static const tile_shape shapes[] = {EACH_SHAPE(LIST_SHAPE)};

/* `memo` is the block whose transformed input the scratch holds. */
static void winograd(const winograd_arguments *p, isize begin, isize end, worker *self) {
  const tile_shape *shape = shapes;
  while (shape->height != p->down.tile || shape->width != p->across.tile) shape++;
  const isize positions = shape->height * shape->width, panels = ceil_div(p->w.columns, p->w.panel);
  float *v = self->scratch, *m = v + positions * p->input_pitch, *staged = m + positions * p->output_pitch;
  for (isize item = begin; item < end; item++) {
    const isize block = item / panels, channel = item % panels * p->w.panel, width = panel_width(&p->w, channel);
    const isize first = p->tiles * block / p->blocks, count = p->tiles * (block + 1) / p->blocks - first;
    const bool again = self->memo == block;
    if (!again)
      for (isize t = 0; t < count; t++) shape->load(p, corner_of(p, first + t), v + t * p->row_pitch);
    self->memo = block;

    product job = {.rows = count, .a_stride = p->row_pitch, .w = p->w, .y_stride = width, .post = NO_EPILOGUE};
    job.w.columns = width;
    job.already_staged = again;
    for (isize i = 0; i < positions; i++) {
      job.a = v + i * p->input_pitch;
      job.w.data = p->w.data + (channel * positions + i * width) * panel_height(&p->w);
      job.y = m + i * p->output_pitch;
      if (p->w.half) job.staged = staged + i * staged_size(count, &p->w);
      multiply(&job);
    }
    for (isize t = 0; t < count; t++) shape->store(p, corner_of(p, first + t), m + t * width, channel);
  }
}
