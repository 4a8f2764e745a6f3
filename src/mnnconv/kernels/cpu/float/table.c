/* What Python can reach of the float kernels. */
#include "../loops.h"
#include "attention.h"
#include "depthwise.h"
#include "gemm.h"
#include "operations.h"
#include "winograd.h"

#define TYPES(F)                                                                                              \
  F(nest) F(walk) F(window) F(spacing) F(unary) F(epilogue) F(matrix) F(depthwise_layer) F(winograd_axis)     \
  F(operation) F(reduction) F(conversion) F(cell_kind) F(heads)

#define KERNELS(F)                                                                                            \
  F(convolve) F(separable) F(winograd) F(strassen) F(attention) F(recurrent) F(pool) F(resize)                \
  F(elementwise) F(convert) F(reduce) F(find_extreme) F(softmax) F(layer_norm) F(dot) F(copy) F(pack)     \
  F(gather) F(top_k) F(suppress) F(factorize) F(attend_segments) F(join_segments) F(narrow_foreign) F(balance)

KERNEL_TABLE(TYPES, KERNELS);
