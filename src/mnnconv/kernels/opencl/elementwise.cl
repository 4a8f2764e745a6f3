/* Copies, casts and element-wise arithmetic between strided tensors, and gathering.

   Elements travel as 32-bit words. A tensor's format is the size of its elements: 2 is a half, which travels as a
   float; 8 is an integer that fits in 32 bits; 1 is a byte, and -1 a signed one. */

#include "formula.cl"

#ifdef FORMULA

/* y = the formula. An item writes Y_BYTES: one element, or four. */
kernel void evaluate(int count, FORMULA_PARAMETERS, global uchar *y, int y_at, int8 y_strides) {
  if (get_global_id(0) >= count) return;
  const float4 v = evaluated(get_global_id(0), FORMULA_ARGUMENTS);
  const int at = y_at + locate(get_global_id(0), formula_sizes, y_strides, 0, 0, 0).s0;
#if Y_BYTES == 16
  *(global float4 *)((global float *)y + at) = v;
#elif Y_BYTES == 8
  const float4 finite = (float4)(within_half(v.s0), within_half(v.s1), within_half(v.s2), within_half(v.s3));
  write_vec4((global half *)y, at, finite);
#elif Y_BYTES == 4
  ((global float *)y)[at] = v.s0;
#else
  vstore_half(within_half(v.s0), at, (global half *)y);
#endif
}

#else

INLINE int read_word(global const uchar *x, int at, int format) {
  switch (format) {
    case 4: return ((global const int *)x)[at];
    case 2: return as_int(vload_half(at, (global const half *)x));
    case 8: return ((global const int2 *)x)[at].lo;
    case 1: return x[at];
    case -1: return (char)x[at];
  }
  return 0;
}

INLINE void write_word(global uchar *y, int at, int format, int word) {
  if (format == 4) ((global int *)y)[at] = word;
  else if (format == 2) vstore_half(within_half(as_float(word)), at, (global half *)y);
  else if (format == 8) ((global int2 *)y)[at] = (int2)(word, word >> 31);
  else y[at] = word;
}

/* As in NumPy, a division by zero gives zero, and the lowest integer divided by -1 wraps. */
INLINE int divided(int operation, int a, int b) {
  if (b == 0) return 0;
  const int quotient = b == -1 ? -(uint)a : a / b, rest = a - (uint)quotient * b;
  const bool below = rest != 0 && (rest ^ b) < 0;
  if (operation == INT_DIV || operation == INT_FLOORDIV) return quotient - (below && operation == INT_FLOORDIV);
  return below && operation == INT_MOD ? rest + b : rest;
}

INLINE int on_words(int operation, int a, int b, int c, float low, float high) {
  const float p = as_float(a), q = as_float(b);
  switch (operation) {
    case SELECT: return a ? b : c;
    case TO_FLOAT: return as_int((float)a);
    case TO_INT: return (int)p;
    case QUANTIZE: return convert_int_sat(clamp(rint(p / q) + c, low, high));
    case DEQUANTIZE: return as_int(((float)a - (float)c) * q);
    case EQ: return p == q;
    case NE: return p != q;
    case LT: return p < q;
    case LE: return p <= q;
    case GT: return p > q;
    case GE: return p >= q;
    case INT_EQ: return a == b;
    case INT_NE: return a != b;
    case INT_LT: return a < b;
    case INT_LE: return a <= b;
    case INT_GT: return a > b;
    case INT_GE: return a >= b;
    case INT_ADD: return (uint)a + b;
    case INT_SUB: return (uint)a - b;
    case INT_MUL: return (uint)a * b;
    case INT_DIV: case INT_FLOORDIV: case INT_MOD: case INT_FMOD: return divided(operation, a, b);
    case INT_LOWER: return min(a, b);
    case INT_HIGHER: return max(a, b);
    case INT_SQDIFF: return ((uint)a - b) * ((uint)a - b);
    case INT_AND: return a & b;
    case INT_OR: return a | b;
    case INT_XOR: return a ^ b;
    case INT_ABS: return a < 0 ? -(uint)a : a;
    case INT_SIGN: return (a > 0) - (a < 0);
  }
  return a;
}

/* y = operation(a, b, c); from FLOAT on, y = function(clip(that)). `formats` are those of y, a, b and c. */
kernel void map(int count, int8 sizes, int4 formats, int operation, float low, float high, int function, float alpha,
                global uchar *y, int y_at, int8 y_strides, global const uchar *a, int a_at, int8 a_strides,
                global const uchar *b, int b_at, int8 b_strides, global const uchar *c, int c_at, int8 c_strides) {
  if (get_global_id(0) >= count) return;
  const int4 at = locate(get_global_id(0), sizes, y_strides, a_strides, b_strides, c_strides);
  const int first = read_word(a, a_at + at.s1, formats.s1), second = read_word(b, b_at + at.s2, formats.s2);
  const int third = read_word(c, c_at + at.s3, formats.s3);
  int word = first;
  if (operation >= FLOAT) {
    const float value = on_floats(operation, as_float(first), as_float(second), as_float(third));
    word = as_int(of_float(function, limited(value, low, high), alpha));
  } else if (operation != KEEP) {
    word = on_words(operation, first, second, third, low, high);
  }
  write_word(y, y_at + at.s0, formats.s0, word);
}

#ifndef RARE
/* y = x at `indices` along an axis of `size` elements, `step` apart. An index out of range sets `fault` to `mark`. */
kernel void gather(int count, int8 sizes, int4 formats, int size, int step, global int *fault, int fault_at, int mark,
                   global uchar *y, int y_at, int8 y_strides, global const uchar *x, int x_at, int8 x_strides,
                   global const uchar *indices, int indices_at, int8 indices_strides) {
  if (get_global_id(0) >= count) return;
  const int4 at = locate(get_global_id(0), sizes, y_strides, x_strides, indices_strides, 0);
  int index = read_word(indices, indices_at + at.s2, formats.s2);
  if (index < -size || index >= size) {
    atomic_cmpxchg(fault + fault_at, 0, mark);
    index = 0;
  }
  const int word = read_word(x, x_at + at.s1 + (index < 0 ? index + size : index) * step, formats.s1);
  write_word(y, y_at + at.s0, formats.s0, word);
}
#endif

#endif
