/* Two lines of a 3x3 depthwise convolution at once. They share their loads, and have enough sums to hide latency. */
#pragma once

#include "depthwise.h"

#define TWO_LINES_TILE 7

/* Three cells side by side, of which the middle one is never padding. */
INLINE bool is_plain_three(const window *w, isize stride) {
  return w->size == 3 && w->stride == stride && w->dilation == 1 && w->pad <= 1 &&
         (w->output - 1) * stride + 1 - w->pad < w->input;
}

INLINE bool takes_two_lines(const depthwise_layer *layer) {
  const isize stride = layer->down.stride;
  return REGISTERS >= 32 && stride <= 2 && is_plain_three(&layer->down, stride) &&
         is_plain_three(&layer->across, stride) && layer->across.output >= TWO_LINES_TILE &&
         layer->channels % LANES == 0;
}

/* For a layer that `takes_two_lines`. There are 3 + stride `lines` of input, and those that are padding are NULL. */
#define depthwise_two_lines SYMBOL(depthwise_two_lines)
void depthwise_two_lines(const depthwise_layer *layer, const float *const *lines, isize x_stride, float *y,
                         isize y_stride, isize y_line);
