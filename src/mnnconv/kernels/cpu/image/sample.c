/* Resizes, crops or warps an 8-bit image, mixes its channels and stores them, in one pass. An item is an output row.

   A lane is an output pixel. Its source position is a column's term plus a row's, which covers any affine map.
   Positions have FRACTION_BITS after the point. */
#include "../vector.h"

#define FRACTION_BITS 10

/* PACKED: up to four channels side by side. A luma plane with pairs of chroma below it is read as Y and the pair
   (PLANES), or converted to R, G, B. */
CHOICES(encoding, PACKED, PLANES, NV12, NV21);

KERNEL(sample,
       const uint8_t *source; isize bytes, stride, pixel, chroma; encoding encoding;
       isize left, top, right, bottom; float border[3];                  /* outside the bounds: black, as PLANES hold it */
       const int32_t *column_x, *column_y, *row_x, *row_y;               /* each padded by a vector */
       isize precision;                                                  /* bits that count: 0 nearest, all to resize */
       isize channels, width; float mix[16], offset[4];                  /* output c = mix[c] . input + offset[c] */
       float *floats; uint8_t *levels; isize channel_step, pixel_step;); /* one of the two outputs is NULL */

/* Pixels are fetched a run at a time by scalar loads, which beat vector gathers. The run is long enough for the
   stores of one step to have landed before the next step loads them as vectors. */
#define RUN 64
#define VECTORS (RUN / LANES)

/* One of the up to four source pixels that each output pixel of a run sums. */
typedef struct {
  vf weight[VECTORS];
  vi pixel[VECTORS], pair[VECTORS]; /* first their offsets, then the four bytes there */
} tap;

INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf byte(vi word, int index) { return to_float((word >> 8 * index) & 255); }
INLINE vi load_positions(const int32_t *p) { return (vi)vload((const float *)p); }

/* Volatile, or the compiler would assemble vectors lane by lane. */
INLINE void copy_word(void *to, const uint8_t *from) {
  typedef uint32_t word __attribute__((aligned(1), may_alias));
  *(volatile word *)to = *(const word *)from;
}

/* A pixel outside the bounds gets no weight, and the offset of one that can be read. */
INLINE void aim(const sample_arguments *a, const bool packed, tap *t, isize v, vi x, vi y, vf weight) {
  const vi inside = (x >= (int32_t)a->left) & (x < (int32_t)a->right) & (y >= (int32_t)a->top) & (y < (int32_t)a->bottom);
  t->weight[v] = (vf)((vi)weight & inside);
  t->pixel[v] = (y * (int32_t)a->stride + x * (int32_t)a->pixel) & inside;
  if (!packed) t->pair[v] = ((int32_t)a->chroma + (y >> 1) * (int32_t)a->stride + (x & ~1)) & inside;
}

/* Replaces offsets by the four bytes there, the first lowest. Near the image's end, a load starts earlier and is
   shifted. */
INLINE void fetch(const sample_arguments *a, vi *offsets, isize vectors) {
  int32_t starts[RUN], words[RUN];
  for (isize v = 0; v < vectors; v++) {
    const vi beyond = offsets[v] - (int32_t)(a->bytes - 4), excess = beyond & (beyond > 0);
    vstore((float *)starts + v * LANES, (vf)(offsets[v] - excess));
    offsets[v] = excess * 8;
  }
  for (isize v = 0; v < vectors; v++)
    UNROLL for (int i = 0; i < LANES; i++) copy_word(words + v * LANES + i, a->source + starts[v * LANES + i]);
  for (isize v = 0; v < vectors; v++) offsets[v] = load_positions(words + v * LANES) >> offsets[v];
}

/* ITU-R BT.601 with luma from 16 to 235, as cameras and video decoders give it. */
INLINE void to_rgb(vf channels[4], vf u, vf v) {
  const vf zero = vsplat(0), full = vsplat(255), luma = vabove(zero, channels[0] - 16) * 1.164f;
  channels[0] = vclip(luma + 1.596f * (v - 128), zero, full);
  channels[1] = vclip(luma - 0.813f * (v - 128) - 0.391f * (u - 128), zero, full);
  channels[2] = vclip(luma + 2.018f * (u - 128), zero, full);
}

INLINE void add_tap(const sample_arguments *a, const bool packed, const tap *t, isize v, vf sum[4]) {
  vf channels[4] = {byte(t->pixel[v], 0), byte(t->pixel[v], 1), byte(t->pixel[v], 2)};
  if (!packed) {
    channels[1] = byte(t->pair[v], 0), channels[2] = byte(t->pair[v], 1);
    if (a->encoding == NV12) to_rgb(channels, channels[1], channels[2]);
    if (a->encoding == NV21) to_rgb(channels, channels[2], channels[1]);
  }
  UNROLL for (int c = 0; c < 3; c++) sum[c] += t->weight[v] * channels[c];
  if (packed && a->pixel == 4) sum[3] += t->weight[v] * byte(t->pixel[v], 3);
}

INLINE void store(const sample_arguments *a, isize first, isize count, vf values) {
  if (a->floats && a->pixel_step == 1) {
    vstore_n(a->floats + first, values, count);
  } else if (a->floats) {
    for (isize i = 0; i < count; i++) a->floats[first + i * a->pixel_step] = values[i];
  } else {
    const vi levels = __builtin_convertvector(vclip(values + 0.5f, vsplat(0), vsplat(255)), vi);
    for (isize i = 0; i < count; i++) a->levels[first + i * a->pixel_step] = (uint8_t)levels[i];
  }
}

INLINE vf fraction(const sample_arguments *a, vi position) {
  const int32_t kept = (1 << FRACTION_BITS) - (1 << (FRACTION_BITS - a->precision));
  return to_float(position & kept) / (1 << FRACTION_BITS);
}

INLINE vf share(int tap, vf across, vf down) { return (tap % 2 ? across : 1 - across) * (tap / 2 ? down : 1 - down); }

INLINE void fill_taps(const sample_arguments *a, const bool packed, const int count, tap *taps, isize row, isize first,
                      isize vectors) {
  for (isize v = 0; v < vectors; v++) {
    const vi at_x = load_positions(a->column_x + first + v * LANES) + a->row_x[row], x = at_x >> FRACTION_BITS;
    const vi at_y = load_positions(a->column_y + first + v * LANES) + a->row_y[row], y = at_y >> FRACTION_BITS;
    UNROLL for (int t = 0; t < count; t++)
      aim(a, packed, &taps[t], v, x + t % 2, y + t / 2, share(t, fraction(a, at_x), fraction(a, at_y)));
  }
  UNROLL for (int t = 0; t < count; t++) {
    fetch(a, taps[t].pixel, vectors);
    if (!packed) fetch(a, taps[t].pair, vectors);
  }
}

INLINE isize chroma_row(const sample_arguments *a, isize y) { return a->chroma + y / 2 * a->stride; }

/* The common case: a bilinear resize reads two rows, and gives no weight to a pixel outside the bounds. In a plane,
   one word holds both of a row's taps. */
INLINE void fill_resizing_taps(const sample_arguments *a, const bool packed, tap *taps, isize row, isize first,
                               isize vectors) {
  const isize y = a->row_y[row] >> FRACTION_BITS;
  const uint8_t *upper = a->source + y * a->stride;
  const uint8_t *pairs[2] = {a->source + chroma_row(a, y) * !packed, a->source + chroma_row(a, y + 1) * !packed};
  const vf down = fraction(a, a->row_y[row] + (vi){0});
  for (isize v = 0; v < vectors; v++) {
    const int32_t *at_x = a->column_x + first + v * LANES;
    UNROLL for (int t = 0; t < 4; t++) taps[t].weight[v] = share(t, fraction(a, load_positions(at_x)), down);
    UNROLL for (int i = 0; i < LANES; i++) {
      const isize x = at_x[i] >> FRACTION_BITS;
      const uint8_t *corner = upper + (packed ? x * a->pixel : x);
      UNROLL for (int t = 0; t < 4; t += packed ? 1 : 2) {
        copy_word((int32_t *)&taps[t].pixel[v] + i, corner + t % 2 * a->pixel + t / 2 * a->stride);
        if (!packed) copy_word((int32_t *)&taps[t].pair[v] + i, pairs[t / 2] + (x & ~1));
      }
    }
  }
  for (isize v = 0; v < vectors && !packed; v++) {
    const vi odd = load_positions(a->column_x + first + v * LANES) >> FRACTION_BITS & 1;
    UNROLL for (int t = 0; t < 4; t += 2) {
      taps[t + 1].pixel[v] = taps[t].pixel[v] >> 8;
      taps[t + 1].pair[v] = taps[t].pair[v] >> 16 * odd;
    }
  }
}

INLINE void sample_run(const sample_arguments *a, const bool packed, const int count, isize row, isize first) {
  const isize vectors = imin(VECTORS, ceil_div(a->width - first, LANES)), lower = (a->row_y[row] >> FRACTION_BITS) + 1;
  const bool room_below = (packed ? lower * a->stride : chroma_row(a, lower)) + a->stride + 4 <= a->bytes;
  tap taps[4];
  if (count == 4 && a->precision == FRACTION_BITS && room_below) fill_resizing_taps(a, packed, taps, row, first, vectors);
  else fill_taps(a, packed, count, taps, row, first, vectors);
  for (isize v = 0, column = first; v < vectors; v++, column += LANES) {
    vf outside = vsplat(1), sum[4] = {0};
    UNROLL for (int t = 0; t < count; t++) {
      add_tap(a, packed, &taps[t], v, sum);
      outside -= taps[t].weight[v];
    }
    if (!packed) UNROLL for (int c = 0; c < 3; c++) sum[c] += outside * a->border[c];
    for (isize c = 0; c < a->channels; c++) {
      const float *m = a->mix + 4 * c;
      const vf values = a->offset[c] + m[0] * sum[0] + m[1] * sum[1] + m[2] * sum[2] + m[3] * sum[3];
      store(a, c * a->channel_step + (row * a->width + column) * a->pixel_step, imin(LANES, a->width - column), values);
    }
  }
}

static void sample(const sample_arguments *arguments, isize begin, isize end, worker *self) {
  const sample_arguments a = *arguments; /* a copy, which stores through `levels` cannot alias */
  for (isize row = begin; row < end; row++)
    for (isize first = 0; first < a.width; first += RUN)
      if (a.encoding == PACKED) a.precision ? sample_run(&a, true, 4, row, first) : sample_run(&a, true, 1, row, first);
      else a.precision ? sample_run(&a, false, 4, row, first) : sample_run(&a, false, 1, row, first);
}

#define TYPES(F) F(encoding)
#define KERNELS(F) F(sample)
KERNEL_TABLE(TYPES, KERNELS);
