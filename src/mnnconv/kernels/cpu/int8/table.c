/* What Python can reach of the int8 kernels. */
#include "../loops.h"
#include "../window.h"
#include "operations.h"
#include "results.h"

#define TYPES(F) F(nest) F(walk) F(window) F(spacing) F(rounding) F(scaling) F(mixture) F(byte_operation)
#define KERNELS(F) F(int8_convolve) F(int8_depthwise) F(int8_dot) F(int8_elementwise) F(int8_pool) F(int8_widen)

KERNEL_TABLE(TYPES, KERNELS);
