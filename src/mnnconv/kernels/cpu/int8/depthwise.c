/* Depthwise convolution through the dot product.

   For a run of output pixels, the lines under the window are first interleaved, four at a time, into planes of quads
   with the padding in them. One dot product then takes a column of up to four taps, for a vector of channels. */
#include "../window.h"
#include "results.h"

#define PIXELS 4

/* The lines of `x` are dense. `w` is [vectors of channels][depth][LANES] quads, and `depth_offsets` says where in the
   planes each of them meets the first pixel. A line is computed in runs of `run` pixels, a multiple of PIXELS.
   An item is a line of output. Scratch: the planes, `plane_size` quads apart, each with a strip to spare. */
KERNEL(int8_depthwise,
  const byte *x; spacing x_spacing; isize x_zero; window down, across; isize channels, run, plane_size;
  const int32_t *w, *depth_offsets; isize depth; scaling scales;
  void *y; spacing y_spacing; rounding last;
);

static void fill_quads(int32_t *plane, isize count, vb filler) {
  for (isize i = 0; i < count; i += LANES) vstore((float *)plane + i, (vf)filler);
}

/* A line that is NULL is padding. */
INLINE void interleave_strip(int32_t *plane, const byte *const lines[4], vb filler, isize at, isize n) {
  vb in[4];
  vi out[4];
  UNROLL for (int i = 0; i < 4; i++) in[i] = lines[i] ? vload_bytes(lines[i] + at, n) : filler;
  vinterleave(in, out);
  UNROLL for (int i = 0; i < 4; i++) vstore((float *)plane + at + i * LANES, (vf)out[i]);
}

/* The planes for `outputs` pixels from `first` on. Each part may overrun, so they are written from left to right. */
static void interleave(const int8_depthwise_arguments *p, const byte *image, isize line, isize first, isize outputs,
                       int32_t *plane) {
  const window *down = &p->down, *across = &p->across;
  const isize origin = first * across->stride - across->pad, channels = p->channels;
  const isize span = (outputs - 1) * across->stride + (across->size - 1) * across->dilation + 1;
  const isize left = imin(span, imax(0, -origin)), right = imax(left, imin(span, across->input - origin));
  const vb filler = (vb){0} + (byte)p->x_zero;
  for (isize tap = 0; tap < down->size; tap += 4, plane += p->plane_size) {
    const byte *lines[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const isize at = line * down->stride - down->pad + (tap + i) * down->dilation;
      const bool inside = tap + i < down->size && at >= 0 && at < down->input && left < right;
      lines[i] = inside ? image + at * p->x_spacing.line + (origin + left) * channels : NULL;
    }
    fill_quads(plane, left * channels, filler);
    EACH_STRIP((right - left) * channels, interleave_strip(plane + left * channels, lines, filler, at, n));
    fill_quads(plane + right * channels, (span - right) * channels, filler);
  }
}

/* One vector of channels of a run. `depth` is 0, or the layer's if that is known when this is compiled. */
INLINE void filter(const int8_depthwise_arguments *p, const int32_t *planes, isize channel, isize offset, isize outputs,
                   const grid *bounds, bool floats, int depth) {
  const isize step = p->across.stride * p->channels, y_step = p->y_spacing.pixel, count = depth ? depth : p->depth;
  const isize columns = imin(LANES, p->channels - channel);
  const int32_t *w = p->w + channel * count, *x = planes + channel;
  const vi start = vload_quads(p->scales.start + channel);
  const vf scale = vload(p->scales.scale + channel), shift = vload(p->scales.offset + channel);
  factor held[3];
  isize offsets[3];
  UNROLL for (int k = 0; k < depth; k++) held[k] = vweights(vload_quads(w + k * LANES)), offsets[k] = p->depth_offsets[k];
  void *y = p->y;
  for (offset += channel; outputs > 0; outputs -= PIXELS, x += PIXELS * step, offset += PIXELS * y_step) {
    vi sum[PIXELS];
    UNROLL for (int m = 0; m < PIXELS; m++) sum[m] = start;
    for (isize k = 0; k < count; k++) {
      const factor weights = depth ? held[k] : vweights(vload_quads(w + k * LANES));
      const int32_t *quads = x + (depth ? offsets[k] : p->depth_offsets[k]);
      UNROLL for (int m = 0; m < PIXELS; m++) sum[m] = vdot(sum[m], vinputs(vload_quads(quads + m * step)), weights);
    }
    vf results[PIXELS];
    UNROLL for (int m = 0; m < PIXELS; m++) results[m] = vfloat(sum[m]) * scale + shift;
    if (floats) store_floats(results, &p->last, (float *)y + offset, y_step, imin(outputs, PIXELS), columns, PIXELS, 1);
    else store_bytes(results, bounds, (byte *)y + offset, y_step, outputs, columns, PIXELS, 1);
  }
}

static void int8_depthwise(const int8_depthwise_arguments *arguments, isize begin, isize end, worker *self) {
  const int8_depthwise_arguments own = *arguments, *p = &own; /* a copy, which no store can alias */
  const grid bounds = grid_for(&p->last);
  int32_t *planes = self->scratch;
  for (isize item = begin; item < end; item++) {
    const isize image = item / p->down.output, line = item % p->down.output;
    for (isize first = 0; first < p->across.output; first += p->run) {
      const isize outputs = imin(p->run, p->across.output - first);
      const isize offset = image * p->y_spacing.image + line * p->y_spacing.line + first * p->y_spacing.pixel;
      interleave(arguments, p->x + image * p->x_spacing.image, line, first, round_up(outputs, PIXELS), planes);
      for (isize channel = 0; channel < p->channels; channel += LANES) {
        if (p->depth == 3 && !p->last.floats) filter(p, planes, channel, offset, outputs, &bounds, false, 3);
        else filter(p, planes, channel, offset, outputs, &bounds, p->last.floats, 0);
      }
    }
  }
}
