/* The product of gemm.h by Winograd's fast inner product, for processors that add beside their multipliers.

     x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

   The last two terms are summed once for a row of the input and once for a column of weights: their corrections.
   In each group of three steps of depth the last two are such a pair, so two multiply-adds and two additions do for
   three. Steps that are left over are single.

   Adding an input to a weight drowns the smaller. So powers of two bring both to about 1: one for each feature, which
   moves its size from the weights to the input, and then a unit for each row and for each column. */
#pragma once

#include "gemm.h"

#define GROUP 3

#if defined(VECTOR_AVX512)
#define IS_PAIRED(w) ((w)->scales != NULL)
#else
#define IS_PAIRED(w) false
#endif

/* Fills `p->staged` from `p->a`, which has no depth offsets. */
#define scale_rows SYMBOL(scale_rows)
void scale_rows(const product *p);

/* Computes the panel at `column` of a product whose `a` is the staged one, with the epilogue's stages up to the clip. */
#define multiply_pairs SYMBOL(multiply_pairs)
void multiply_pairs(const product *p, isize column);
