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
