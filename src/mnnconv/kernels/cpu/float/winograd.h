#pragma once

#include "../kernel.h"

#define MAX_TILE 8
#define MAX_PAIRS 3

/* One axis: `tile` inputs give `step` outputs. `tile` is 4, 6 or 8, or 1 along an axis that has no window.
   outer     the product of (s - p^2) over all pairs, as coefficients of s from the lowest, without the leading 1
   inner[j]  the same without pair j, at inner[j * MAX_PAIRS]
   powers    p_j^i at [i * MAX_PAIRS + j] */
RECORD(winograd_axis, isize tile, step, pad, input, output; float outer[3], inner[9], powers[21];);
