/* A window that slides along one axis. */
#pragma once

#include "kernel.h"

/* Tap t of output o reads input o * stride + t * dilation - pad, if that lies in [0, input). */
RECORD(window, isize size, stride, dilation, pad, input, output;);

typedef struct {
  isize origin;     /* the position of tap 0 */
  isize first, end; /* the taps that fall inside the input; there may be none */
} reach;

INLINE reach reach_of(const window *w, isize output) {
  const isize origin = output * w->stride - w->pad;
  if (w->dilation == 1) return (reach){origin, imax(0, -origin), imin(w->size, w->input - origin)};
  return (reach){origin, origin < 0 ? ceil_div(-origin, w->dilation) : 0,
                 imin(w->size, origin < w->input ? ceil_div(w->input - origin, w->dilation) : 0)};
}

/* How far apart the images, lines and pixels of a tensor are whose channels are adjacent. */
RECORD(spacing, isize image, line, pixel;);

/* The part of a window that lies inside an image, from the cell at offset `start`. A count may be zero or less. */
typedef struct {
  isize start, lines, columns, line_stride, column_stride;
} cells;

INLINE cells cells_under(const window *down, const window *across, const spacing *image, isize line, isize column) {
  const reach lines = reach_of(down, line), columns = reach_of(across, column);
  const isize line_stride = down->dilation * image->line, column_stride = across->dilation * image->pixel;
  const isize corner = lines.origin * image->line + columns.origin * image->pixel;
  return (cells){corner + lines.first * line_stride + columns.first * column_stride, lines.end - lines.first,
                 columns.end - columns.first, line_stride, column_stride};
}
