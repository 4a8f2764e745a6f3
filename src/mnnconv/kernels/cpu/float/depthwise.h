/* Depthwise convolution, a line of output at a time. */
#pragma once

#include "../window.h"
#include "epilogue.h"

/* `w` is [channels / LANES, rounded up][down.size][across.size][LANES]. The epilogue has no residual. */
RECORD(depthwise_layer, window down, across; isize channels; const float *w; epilogue post;);

/* `lines[t]` is the line of input under vertical tap t, for t in [first, end). */
#define depthwise_line SYMBOL(depthwise_line)
void depthwise_line(const depthwise_layer *layer, const float *const *lines, isize first, isize end, isize x_stride,
                    float *y, isize y_stride);
