/* A tile is a few neighbouring outputs of one vector of channels. For the common windows each input is loaded once per
   line and fed to all the outputs that it reaches. */
#include "depthwise.h"

#define MAX_TILE 8
#define MAX_SIZE 7

typedef struct {
  const depthwise_layer *layer;
  const float *const *lines;
  isize first, end, x_stride;
  float *y;
  isize y_stride;
} line_job;

/* What is known when a variant is compiled. `size` 0 stands for any window. An `edge` tile may lie anywhere and have
   any number of lanes. The others are whole, and at most half a window of them at each end is outside the input. */
typedef struct {
  int tile, size, stride;
  bool edge;
} variant;

INLINE bool inside(isize position, isize extent) { return (size_t)position < (size_t)extent; }

INLINE void add_line(vf *sum, const float *line, isize origin, const line_job *j, const float *w, isize lanes,
                     variant v) {
  const window *across = &j->layer->across;
  const isize input = across->input, x_stride = j->x_stride;
  if (!v.size) {
    for (isize t = 0; t < across->size; t++, origin += across->dilation)
      UNROLL for (int o = 0; o < v.tile; o++) {
        const isize at = origin + o * across->stride;
        if (!v.edge || inside(at, input)) sum[o] += vload_n(line + at * x_stride, lanes) * vload(w + t * LANES);
      }
    return;
  }
  vf taps[MAX_SIZE];
  UNROLL for (int t = 0; t < v.size; t++) taps[t] = vload(w + t * LANES);
  line += origin * x_stride;
  const int span = (v.tile - 1) * v.stride + v.size;
  UNROLL for (int i = 0; i < span; i++) {
    if (i) STEP(line, x_stride);
    if ((v.edge || i < v.size / 2 || i >= span - v.size / 2) && !inside(origin + i, input)) continue;
    const vf x = vheld(vload_n(line, lanes));
    UNROLL for (int t = 0; t < v.size; t++)
      if (i >= t && (i - t) % v.stride == 0 && (i - t) / v.stride < v.tile) sum[(i - t) / v.stride] += x * taps[t];
  }
}

INLINE void tile(const line_job *j, isize output, isize channel, isize lanes, variant v) {
  const depthwise_layer *layer = j->layer;
  const isize size = v.size ? v.size : layer->across.size, origin = output * layer->across.stride - layer->across.pad;
  const vf bias = layer->post.bias ? vload_n(layer->post.bias + channel, lanes) : vsplat(0);
  const float *w = layer->w + channel * layer->down.size * size;
  vf sum[MAX_TILE];
  UNROLL for (int o = 0; o < v.tile; o++) sum[o] = bias;
  for (isize t = j->first; t < j->end; t++)
    add_line(sum, j->lines[t] + channel, origin, j, w + t * size * LANES, lanes, v);

  const vf low = vsplat(layer->post.low), high = vsplat(layer->post.high);
  const isize y_stride = j->y_stride, outputs = layer->across.output - output;
  float *y = j->y + output * y_stride + channel;
  UNROLL for (int o = 0; o < v.tile; o++) {
    if (!v.edge || o < outputs) vstore_n(y, vclip(sum[o], low, high), lanes);
    STEP(y, y_stride);
  }
}

/* Computes whole vectors of the whole tile at `output`, if there is such a tile. Gives the number of channels done. */
INLINE isize whole_tiles(const line_job *j, isize output, variant v) {
  const window *across = &j->layer->across;
  const isize origin = output * across->stride - across->pad, slack = v.size / 2;
  const isize last = origin + (v.tile - 1) * across->stride + (across->size - 1) * across->dilation;
  if (output + v.tile > across->output || origin + slack < 0 || last - slack >= across->input) return 0;
  isize c = 0;
  for (; c + LANES <= j->layer->channels; c += LANES) tile(j, output, c, LANES, v);
  return c;
}

/* A last tile that would overhang moves back. Of the two widths, a line takes the one that repeats less work. */
INLINE void line(const line_job *job, int size, int stride) {
  const depthwise_layer layer = *job->layer; /* copies, which no store can alias */
  line_job j = *job;
  j.layer = &layer;
  const isize outputs = layer.across.output, width = round_up(outputs, 7) < round_up(outputs, 8) ? 7 : 8;
  for (isize next = 0; next < outputs; next += width) {
    const isize output = imax(0, imin(next, outputs - width));
    isize c = width == 7 ? whole_tiles(&j, output, (variant){7, size, stride, false})
                         : whole_tiles(&j, output, (variant){8, size, stride, false});
    for (; c < layer.channels; c += LANES) tile(&j, output, c, layer.channels - c, (variant){8, size, stride, true});
  }
}

#define DEFINE_LINE(size, stride) \
  static __attribute__((noinline)) void line_##size##_##stride(const line_job *j) { line(j, size, stride); }
#define EACH_WINDOW(F) F(3, 1) F(3, 2) F(5, 1) F(5, 2) F(7, 1)
EACH_WINDOW(DEFINE_LINE)
DEFINE_LINE(0, 0)

void depthwise_line(const depthwise_layer *layer, const float *const *lines, isize first, isize end, isize x_stride,
                    float *y, isize y_stride) {
  const window *across = &layer->across;
  void (*compute)(const line_job *) = line_0_0;
#define CHOOSE_LINE(taps, step) \
  if (across->size == taps && across->stride == step && across->dilation == 1) compute = line_##taps##_##step;
  EACH_WINDOW(CHOOSE_LINE)
  compute(&(line_job){layer, lines, first, end, x_stride, y, y_stride});
  activate(&layer->post, y, y_stride, across->output, layer->channels);
}
