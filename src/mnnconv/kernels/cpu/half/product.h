/* The product of float/gemm.h on numbers of 16 bits. Its input and its result are floats all the same.

   A float set that has such a product is compiled with HALF_SET naming it, and calls it for a `matrix` that is `half`.
   Two halves that follow each other in depth make a pair, which takes the place of one float. */
#pragma once

#include "../float/gemm.h"

#if defined(HALF_SET)
#define IS_HALF(w) ((w)->half)
#else
#define IS_HALF(w) false
#endif

/* Makes a panel of halves from [depth][width] floats. It may overwrite those if there are two rows or more. */
#define narrow_panel JOIN(HALF_SET, narrow_panel)
void narrow_panel(const float *x, float *y, isize depth, isize width);

/* Fills `p->staged` from `p->a`. */
#define narrow_rows JOIN(HALF_SET, narrow_rows)
void narrow_rows(const product *p);

/* Computes the panel at `column` of a product whose `a` is the staged one, with the epilogue's stages up to the clip. */
#define multiply_halves JOIN(HALF_SET, multiply_halves)
void multiply_halves(const product *p, isize column);
