/* Copies, casts and element-wise arithmetic between strided tensors, and gathering.

   Elements travel as 32-bit words. A tensor's format is the size of its elements: 2 is a half, which travels as a
   float; 8 is an integer that fits in 32 bits; 1 is a byte, and -1 a signed one.

   The functions that networks seldom use are slow to compile, so only a program with RARE has them. */

enum {
  KEEP, SELECT, TO_FLOAT, TO_INT, QUANTIZE, DEQUANTIZE,
  EQ, NE, LT, LE, GT, GE, INT_EQ, INT_NE, INT_LT, INT_LE, INT_GT, INT_GE,
  INT_ADD, INT_SUB, INT_MUL, INT_DIV, INT_FLOORDIV, INT_MOD, INT_FMOD, INT_LOWER, INT_HIGHER, INT_SQDIFF,
  INT_AND, INT_OR, INT_XOR, INT_ABS, INT_SIGN,
  FLOAT, ADD, SUB, MUL, DIV, FLOORDIV, LOWER, HIGHER, SQDIFF, MULTIPLY_ADD, PRELU, MOD, FMOD, POW, ATAN2
};

enum {
  ABS = ACTIVATIONS, NEG, SIGN, SQUARE, FLOOR, CEIL, ROUND, SQRT, RSQRT, RECIPROCAL, EXP, LOG, ERF,
  EXPM1, LOG1P, SOFTPLUS, SIN, COS, TAN, ASIN, ACOS, ATAN, SINH, COSH, ASINH, ACOSH, ATANH
};

#define LARGEST_HALF 65504.0f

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

/* A finite float stays finite as a half, as the lowest float that masks attention must. */
INLINE void write_word(global uchar *y, int at, int format, int word) {
  const float number = as_float(word);
  if (format == 4) ((global int *)y)[at] = word;
  else if (format == 2)
    vstore_half(isfinite(number) ? clamp(number, -LARGEST_HALF, LARGEST_HALF) : number, at, (global half *)y);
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

INLINE float on_floats(int operation, float a, float b, float c) {
  switch (operation) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return a / b;
    case FLOORDIV: return floor(a / b);
    case LOWER: return lower(a, b);
    case HIGHER: return higher(a, b);
    case SQDIFF: return (a - b) * (a - b);
    case MULTIPLY_ADD: return a * b + c;
    case PRELU: return a < 0.0f ? a * b : a;
#ifdef RARE
    case MOD: case FMOD: {
      const float rest = fmod(a, b);
      return operation == MOD && rest != 0.0f && (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
    }
    case POW: return pow(a, b);
    case ATAN2: return atan2(a, b);
#endif
  }
  return a;
}

INLINE float of_float(int function, float x, float alpha) {
  switch (function) {
    case IDENTITY: return x;
    case ABS: return fabs(x);
    case NEG: return -x;
    case SIGN: return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x;
    case SQUARE: return x * x;
    case FLOOR: return floor(x);
    case CEIL: return ceil(x);
    case ROUND: return rint(x);
    case SQRT: return sqrt(x);
    case RSQRT: return 1.0f / sqrt(x);
    case RECIPROCAL: return 1.0f / x;
    case EXP: return exp(x);
    case LOG: return log(x);
    case ERF: return erf(x);
#ifdef RARE
    case EXPM1: return expm1(x);
    case LOG1P: return log1p(x);
    case SOFTPLUS: return higher(x, 0.0f) + log1p(exp(-fabs(x)));
    case SIN: return sin(x);
    case COS: return cos(x);
    case TAN: return tan(x);
    case ASIN: return asin(x);
    case ACOS: return acos(x);
    case ATAN: return atan(x);
    case SINH: return sinh(x);
    case COSH: return cosh(x);
    case ASINH: return asinh(x);
    case ACOSH: return acosh(x);
    case ATANH: return atanh(x);
#endif
  }
  return activated((float4)x, function, alpha).s0;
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
    word = as_int(of_float(function, value < low ? low : value > high ? high : value, alpha));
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
