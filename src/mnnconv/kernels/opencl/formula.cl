/* Element-wise operations on floats, and formulas of several that a kernel computes without storing the steps.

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

/* A finite float stays finite as a half, as the lowest float that masks attention must. */
INLINE float within_half(float x) { return isfinite(x) ? clamp(x, -LARGEST_HALF, LARGEST_HALF) : x; }

INLINE float limited(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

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
  return activate((float4)x, function, alpha).s0;
}

/* FORMULA is an expression of `va` to `ve`, which are read from `a` to `e`, and of `numbers`, which holds the bits of floats.

   A_BYTES to E_BYTES say how each tensor is read: 4 or 2 for a float or a half that serves all lanes, 16 or 8 for
   four of them, and 0 for not at all. With TAKE, `e` holds integers, which are added to the positions in `a`. */
#define FORMULA_PARAMETERS                                                                          \
  int8 formula_sizes, int8 numbers, global const uchar *a, int a_at, int8 a_strides,                \
  global const uchar *b, int b_at, int8 b_strides, global const uchar *c, int c_at, int8 c_strides, \
  global const uchar *d, int d_at, int8 d_strides, global const uchar *e, int e_at, int8 e_strides

#ifdef FORMULA

#define FORMULA_ARGUMENTS \
  formula_sizes, numbers, a, a_at, a_strides, b, b_at, b_strides, c, c_at, c_strides, d, d_at, d_strides, e, e_at, e_strides

#define READ_0(x, at) (float4)0.0f
#define READ_2(x, at) (float4)vload_half(at, (global const half *)x)
#define READ_4(x, at) (float4)(((global const float *)x)[at])
#define READ_8(x, at) load_vec4((global const half *)x, at)
#define READ_16(x, at) load_floats((global const float *)x, at)
#define READ_OF(bytes, x, at) READ_##bytes(x, at)
#define READ(bytes, x, at) READ_OF(bytes, x, at)

INLINE float4 operated(int operation, float4 a, float4 b, float4 c) {
  return (float4)(on_floats(operation, a.s0, b.s0, c.s0), on_floats(operation, a.s1, b.s1, c.s1),
                  on_floats(operation, a.s2, b.s2, c.s2), on_floats(operation, a.s3, b.s3, c.s3));
}

INLINE float4 applied(int function, float4 x) {
  return (float4)(of_float(function, x.s0, 0.0f), of_float(function, x.s1, 0.0f), of_float(function, x.s2, 0.0f),
                  of_float(function, x.s3, 0.0f));
}

/* The result for turn `index` of the loops. */
INLINE float4 evaluated(int index, FORMULA_PARAMETERS) {
  int4 at = locate(index, formula_sizes, a_strides, b_strides, c_strides, d_strides) + (int4)(a_at, b_at, c_at, d_at);
#if E_BYTES || defined(TAKE)
  const int last = e_at + locate(index, formula_sizes, e_strides, 0, 0, 0).s0;
#endif
#ifdef TAKE
  at.s0 += ((global const int *)e)[last];
#endif
  const float4 va = READ(A_BYTES, a, at.s0), vb = READ(B_BYTES, b, at.s1), vc = READ(C_BYTES, c, at.s2);
  const float4 vd = READ(D_BYTES, d, at.s3), ve = READ(E_BYTES, e, last);
  return FORMULA;
}

#endif
