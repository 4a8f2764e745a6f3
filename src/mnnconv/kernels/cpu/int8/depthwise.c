/* Depthwise convolution through the dot product.

   The lines under the window come in bands of four. Interleaving a band at one pixel gives a quad for each channel, so
   one dot product takes a column of four taps. For the common windows, each pixel is interleaved once and fed to all
   the outputs that it reaches, whose sums slide along the line in registers. */
#include "../window.h"
#include "results.h"

#define MAX_SIZE 5

/* `w` is [vectors of channels][depth][LANES] quads, and the depth is [terms][columns of the window][bands]: a weight
   that does not fit in a byte is a sum of several. `padding` is a line of the zero point.
   An item is a line of output. Scratch: a pointer for each line of each band. */
KERNEL(int8_depthwise,
  const byte *x, *padding; spacing x_spacing; window down, across; isize channels;
  const int32_t *w; isize depth; scaling scales;
  void *y; spacing y_spacing; rounding last;
);

/* Up to four vectors of channels of the line of output that starts at element `y`. */
typedef struct {
  const int8_depthwise_arguments *p;
  const byte *const *lines;
  isize channel, y;
  grid bounds;
} strip;

/* What is known when a variant is compiled. The window is a square, or of any shape if `size` is 0. */
typedef struct {
  int size, stride, vectors;
} variant;

/* The first `height` of a band's lines, at one offset. */
INLINE void load_band(vi quads[4], const byte *const *lines, isize offset, isize count, int height, int vectors) {
  vb bytes[4];
  UNROLL for (int i = 0; i < 4; i++)
    bytes[i] = i < height ? vload_piece(lines[i] + offset, vectors * LANES, count) : bytes[0];
  vinterleave(bytes, quads);
}

INLINE void any_window(const strip *s, isize count, int vectors) {
  const int8_depthwise_arguments *p = s->p;
  const window *across = &p->across;
  const isize bands = ceil_div(p->down.size, 4), term = across->size * bands;
  const int32_t *w = p->w + s->channel * p->depth;
  const vi padding = vsplat_quad(p->padding);
  for (isize output = 0; output < across->output; output++) {
    vi sum[4];
    start_tile(sum, &p->scales, s->channel, 1, vectors);
    for (isize tap = 0, at = output * across->stride - across->pad; tap < across->size; tap++, at += across->dilation)
      for (isize band = 0; band < bands; band++) {
        vi inputs[4] = {padding, padding, padding, padding};
        if ((size_t)at < (size_t)across->input)
          load_band(inputs, s->lines + 4 * band, at * p->x_spacing.pixel + s->channel, count, 4, vectors);
        for (isize k = tap * bands + band; k < p->depth; k += term)
          UNROLL for (int n = 0; n < vectors; n++)
            sum[n] = vdot_quads(sum[n], inputs[n], vload_quads(w + (n * p->depth + k) * LANES));
      }
    vf x[4];
    scale_tile(x, sum, &p->scales, s->channel, 1, vectors);
    const isize y = s->y + s->channel + output * p->y_spacing.pixel;
    if (p->last.floats) store_floats(x, &p->last, (float *)p->y + y, 0, count, 1, vectors);
    else store_bytes(x, &s->bounds, (byte *)p->y + y, 0, count, 1, vectors);
  }
}

/* For `slide`: adds the band's products with the taps of this phase, where `weights` is quad k of vector n. */
#define EACH_PRODUCT(weights)                                                           \
  UNROLL for (int n = 0; n < v.vectors; n++)                                            \
    UNROLL for (int k = phase * bands + band; k < term; k += v.stride * bands)          \
      sum[k / bands / v.stride][n] = vdot_quads(sum[k / bands / v.stride][n], inputs[n], weights)

/* A round takes `stride` pixels. sum[j] belongs to the output that began j rounds ago, and the oldest is then done. */
INLINE void slide(const strip *s, isize count, variant v) {
  const int8_depthwise_arguments *p = s->p;
  const int bands = (v.size + 3) / 4, open = (v.size + v.stride - 1) / v.stride, term = v.size * bands;
  const isize input = p->across.input, x_step = p->x_spacing.pixel, y_step = p->y_spacing.pixel;
  const isize depth = v.vectors == 1 ? p->depth : term;
  const vi padding = vsplat_quad(p->padding);
  const grid bounds = s->bounds;
  scaling scales = p->scales;
  STEP(scales.start, s->channel);
  STEP(scales.scale, s->channel);
  STEP(scales.offset, s->channel);
  const byte *lines[MAX_SIZE];
  UNROLL for (int i = 0; i < v.size; i++) lines[i] = s->lines[i] + s->channel;
  const bool hold = term * v.vectors * PARTS <= REGISTERS / 2;
  const int32_t *w[4];
  vi held[4][REGISTERS / 2];
  UNROLL for (int n = 0; n < v.vectors; n++) {
    w[n] = p->w;
    STEP(w[n], (s->channel + n * LANES) * depth);
    UNROLL for (int k = 0; k < hold * term; k++) held[n][k] = vload_quads(w[n] + k * LANES);
  }

  vi sum[MAX_SIZE][4] = {0};
  byte *y = (byte *)p->y + s->y + s->channel;
  for (isize at = -p->across.pad, output = 1 - open, end = p->across.output; output < end; output++) {
    UNROLL for (int j = open - 1; j > 0; j--)
      UNROLL for (int n = 0; n < v.vectors; n++) sum[j][n] = sum[j - 1][n];
    start_tile(sum[0], &scales, 0, 1, v.vectors);
    UNROLL for (int phase = 0; phase < v.stride; phase++, at++)
      UNROLL for (int band = 0; band < bands; band++) {
        vi inputs[4] = {padding, padding, padding, padding};
        if (__builtin_expect((size_t)at < (size_t)input, 1))
          load_band(inputs, lines + 4 * band, at * x_step, count, v.size - 4 * band, v.vectors);
        EACH_PRODUCT(hold ? held[n][k] : vload_quads(w[n] + k * LANES));
        for (isize more = term; v.vectors == 1 && more < depth; more += term)
          EACH_PRODUCT(vload_quads(w[n] + (more + k) * LANES));
      }
    if (output < 0) continue;
    vf x[4];
    scale_tile(x, sum[open - 1], &scales, 0, 1, v.vectors);
    store_bytes(x, &bounds, y + output * y_step, 0, count, 1, v.vectors);
  }
}

INLINE isize compute(const strip *s, variant v) {
  const isize count = v.vectors > 1 ? v.vectors * LANES : imin(LANES, s->p->channels - s->channel);
  if (v.size) slide(s, count, v);
  else any_window(s, count, v.vectors);
  return count;
}

/* Gives the number of channels done. The sums of the larger window leave registers for two vectors only. A single
   vector also takes what is rare: a part of one, and weights of several terms. */
#define DEFINE_STRIP(taps, step)                                                        \
  static __attribute__((noinline)) isize strip_##taps##_##step(const strip *s) {        \
    const bool terms = taps && s->p->depth > taps * ceil_div(taps, 4);                  \
    const isize vectors = terms ? 1 : (s->p->channels - s->channel) / LANES;            \
    if (vectors >= 4 && taps != 5) return compute(s, (variant){taps, step, 4});         \
    if (vectors >= 2 && taps != 0) return compute(s, (variant){taps, step, 2});         \
    return compute(s, (variant){taps, step, 1});                                        \
  }
#define EACH_WINDOW(F) F(3, 1) F(3, 2) F(5, 1) F(5, 2)
EACH_WINDOW(DEFINE_STRIP)
DEFINE_STRIP(0, 0)

static void int8_depthwise(const int8_depthwise_arguments *p, isize begin, isize end, worker *self) {
  const window *down = &p->down, *across = &p->across;
  const isize height = round_up(down->size, 4);
  const bool plain = down->size == across->size && across->dilation == 1 && !p->last.floats;
  isize (*compute_strip)(const strip *) = strip_0_0;
#define CHOOSE_STRIP(taps, step) \
  if (plain && across->size == taps && across->stride == step) compute_strip = strip_##taps##_##step;
  EACH_WINDOW(CHOOSE_STRIP)

  const byte **lines = self->scratch;
  strip s = {.p = p, .lines = lines, .bounds = grid_for(&p->last)};
  for (isize item = begin; item < end; item++) {
    const isize image = item / down->output, line = item % down->output;
    const reach taps = reach_of(down, line);
    for (isize t = 0; t < height; t++) {
      const isize offset = image * p->x_spacing.image + (taps.origin + t * down->dilation) * p->x_spacing.line;
      lines[t] = t >= taps.first && t < taps.end ? p->x + offset : p->padding;
    }
    s.y = image * p->y_spacing.image + line * p->y_spacing.line;
    for (s.channel = 0; s.channel < p->channels;) s.channel += compute_strip(&s);
  }
}
