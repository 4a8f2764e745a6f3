#pragma once

#include "../vector.h"

/* A matrix, with the strides that it has in the source and in the target. */
typedef struct {
  isize rows, columns, x_row, x_column, y_row, y_column;
} plane;

#define copy_plane SYMBOL(copy_plane)
void copy_plane(plane p, const float *x, float *y);
