#include "two_lines.h"

#define SIZE 3
#define TILE TWO_LINES_TILE

/* The cells of a line of input that a tile reads. Only the first and the last can be padding. */
typedef struct {
  int count;
  bool has_first, has_last;
  isize stride;
} span;

/* Adds the `r`th line of input to the lines of output that it reaches. */
INLINE void add_line(vf sum[2][TILE], const float *x, span cells, const vf *taps, int r, int stride) {
  UNROLL for (int i = 0; i < cells.count; i++) {
    if (i) STEP(x, cells.stride);
    if ((i == 0 && !cells.has_first) || (i == cells.count - 1 && !cells.has_last)) continue;
    const vf cell = vheld(vload(x));
    UNROLL for (int line = 0; line < 2; line++)
      UNROLL for (int across = 0; across < SIZE; across++) {
        const int down = r - line * stride, o = (i - across) / stride;
        if (down >= 0 && down < SIZE && i >= across && (i - across) % stride == 0 && o < TILE)
          sum[line][o] += cell * taps[down * SIZE + across];
      }
  }
}

/* A last tile that would overhang moves back. */
INLINE void two_lines(const depthwise_layer *given, const float *const *lines, isize x_stride, float *y, isize y_stride,
                      isize y_line, int stride) {
  const depthwise_layer layer = *given; /* a copy, which no store can alias */
  const isize outputs = layer.across.output;
  const int count = (TILE - 1) * stride + SIZE, last = stride + SIZE - 1;
  const vf low = vsplat(layer.post.low), high = vsplat(layer.post.high);
  for (isize next = 0; next < outputs; next += TILE) {
    const isize output = imin(next, outputs - TILE), origin = output * stride - layer.across.pad;
    const span cells = {count, origin >= 0, origin + count <= layer.across.input, x_stride};
    for (isize c = 0; c < layer.channels; c += LANES) {
      const vf bias = layer.post.bias ? vload(layer.post.bias + c) : vsplat(0);
      vf taps[SIZE * SIZE], sum[2][TILE];
      UNROLL for (int t = 0; t < SIZE * SIZE; t++) taps[t] = vheld(vload(layer.w + c * SIZE * SIZE + t * LANES));
      UNROLL for (int o = 0; o < TILE; o++) sum[0][o] = sum[1][o] = bias;
      UNROLL for (int r = 0; r <= last; r++)
        if ((r > 0 && r < last) || lines[r]) add_line(sum, lines[r] + origin * x_stride + c, cells, taps, r, stride);
      float *cell = y + output * y_stride + c;
      UNROLL for (int o = 0; o < TILE; o++) {
        UNROLL for (int line = 0; line < 2; line++) vstore(cell + line * y_line, vclip(sum[line][o], low, high));
        STEP(cell, y_stride);
      }
    }
  }
}

void depthwise_two_lines(const depthwise_layer *layer, const float *const *lines, isize x_stride, float *y,
                         isize y_stride, isize y_line) {
  if (REGISTERS < 32) return;
  if (layer->down.stride == 1) two_lines(layer, lines, x_stride, y, y_stride, y_line, 1);
  else two_lines(layer, lines, x_stride, y, y_stride, y_line, 2);
  for (int line = 0; line < 2; line++)
    activate(&layer->post, y + line * y_line, y_stride, layer->across.output, layer->channels);
}
