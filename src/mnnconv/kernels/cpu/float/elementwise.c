/* Element-wise operations of up to four operands, with broadcasting. */
#include "../loops.h"
#include "epilogue.h"
#include "operations.h"
#include "vmath.h"

typedef uint32_t vu __attribute__((vector_size(LANES * 4)));

/* y = function(clip(op(a, b, c, d))), on elements of four bytes. Along the columns an operand's stride is 0 or 1,
   and the output's is 1. The output may be one of the operands. */
KERNEL(elementwise,
  walk shape; operation op; float low, high; unary function; float alpha;
  const float *a, *b, *c, *d; isize a_strides[MAX_RANK], b_strides[MAX_RANK], c_strides[MAX_RANK], d_strides[MAX_RANK];
  float *y; isize y_strides[MAX_RANK];
);

typedef struct {
  const float *data;
  isize row_stride;
  bool repeats; /* along the columns */
} operand;

static operand operand_at(const float *data, const isize *strides, const patch *at, const walk *shape) {
  return data ? (operand){data + patch_offset(at, shape, strides), strides[1], !strides[0]} : (operand){0};
}

INLINE vf read_operand(operand x, isize row, isize column, isize n) {
  const float *line = x.data + row * x.row_stride;
  if (!x.repeats) return vload_n(line + column, n);
  int32_t bits;
  memcpy(&bits, line, sizeof bits);
  return (vf)((vi){0} + bits);
}

static float float_mod(float a, float b) {
  const float rest = fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* As in NumPy, dividing by zero gives zero, and the one quotient that overflows wraps. */
static int32_t int_div(int32_t a, int32_t b) { return b ? (int32_t)((int64_t)a / b) : 0; }
static int32_t int_fmod(int32_t a, int32_t b) { return b ? (int32_t)((int64_t)a % b) : 0; }
static bool rounds_up(int32_t a, int32_t b) { return int_fmod(a, b) && (a < 0) != (b < 0); }
static int32_t int_floordiv(int32_t a, int32_t b) { return int_div(a, b) - rounds_up(a, b); }
static int32_t int_mod(int32_t a, int32_t b) { return int_fmod(a, b) + (rounds_up(a, b) ? b : 0); }

static vf each_pair(float function(float, float), vf a, vf b) {
  for (int i = 0; i < LANES; i++) a[i] = function(a[i], b[i]);
  return a;
}

static vi each_int_pair(int32_t function(int32_t, int32_t), vi a, vi b) {
  for (int i = 0; i < LANES; i++) a[i] = function(a[i], b[i]);
  return a;
}

INLINE vf vpow(vf a, vf b) {
  const vf exponent = b * vlog_of_normal(vabs(a));
  return all_normal(vselect(vabs(exponent) < 4.0f, a, vsplat(0))) ? vexp(exponent) : each_pair(powf, a, b);
}

/* What does not fit gives INT32_MIN, as NumPy does on x86. */
INLINE vi vtruncate(vf x) {
  return __builtin_convertvector(vselect(vabs(x) < 2147483648.0f, x, vsplat(-2147483648.0f)), vi);
}

INLINE vf arithmetic(operation op, vf a, vf b, vf c, vf d) {
  switch (op) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return a / b;
    case FLOORDIV: return each_lane(floorf, a / b);
    case MOD: return each_pair(float_mod, a, b);
    case FMOD: return each_pair(fmodf, a, b);
    case POW: return vpow(a, b);
    case MIN: return vmin(a, b);
    case MAX: return vmax(a, b);
    case SQDIFF: return (a - b) * (a - b);
    case ATAN2: return each_pair(atan2f, a, b);
    case PRELU: return vselect(a < 0.0f, a * b, a);
    case MULTIPLY_ADD: return a * b + c;
    case STANDARDIZE: return (a - b) * c + d;
    case ADD_PRODUCTS: return a * b + c * d;
    case SUBTRACT_PRODUCTS: return a * b - c * d;
    default: return a;
  }
}

/* The operations whose result must keep every bit. */
INLINE vi exact(operation op, vi a, vi b, vi c) {
  switch (op) {
    case EQ: return -((vf)a == (vf)b);
    case NE: return -((vf)a != (vf)b);
    case LT: return -((vf)a < (vf)b);
    case LE: return -((vf)a <= (vf)b);
    case GT: return -((vf)a > (vf)b);
    case GE: return -((vf)a >= (vf)b);
    case SELECT: return (vi)vselect(a != 0, (vf)b, (vf)c);
    case TO_INT: return vtruncate((vf)a);
    case INT_TO_FLOAT: return (vi)__builtin_convertvector(a, vf);
    case INT_ADD: return (vi)((vu)a + (vu)b);
    case INT_SUB: return (vi)((vu)a - (vu)b);
    case INT_MUL: return (vi)((vu)a * (vu)b);
    case INT_DIV: return each_int_pair(int_div, a, b);
    case INT_FLOORDIV: return each_int_pair(int_floordiv, a, b);
    case INT_MOD: return each_int_pair(int_mod, a, b);
    case INT_FMOD: return each_int_pair(int_fmod, a, b);
    case INT_LOWER: return (vi)vselect(a < b, (vf)a, (vf)b);
    case INT_HIGHER: return (vi)vselect(a > b, (vf)a, (vf)b);
    case INT_EQ: return -(a == b);
    case INT_NE: return -(a != b);
    case INT_LT: return -(a < b);
    case INT_LE: return -(a <= b);
    case INT_GT: return -(a > b);
    case INT_GE: return -(a >= b);
    case INT_AND: return a & b;
    case INT_OR: return a | b;
    default: return a ^ b;
  }
}

typedef struct {
  operand a, b, c, d;
  float *y;
  isize rows, columns;
} block;

INLINE void compute_with(operation op, int operands, const elementwise_arguments *p, block at) {
  const isize y_stride = p->y_strides[1];
  const vf low = vsplat(p->low), high = vsplat(p->high);
  for (isize row = 0; row < at.rows; row++)
    for (isize column = 0; column < at.columns; column += LANES) {
      const isize n = at.columns - column;
      const vf a = read_operand(at.a, row, column, n);
      const vf b = operands > 1 ? read_operand(at.b, row, column, n) : a;
      const vf c = operands > 2 ? read_operand(at.c, row, column, n) : a;
      const vf d = operands > 3 ? read_operand(at.d, row, column, n) : a;
      const vf y = op < EQ ? vclip(arithmetic(op, a, b, c, d), low, high) : (vf)exact(op, (vi)a, (vi)b, (vi)c);
      vstore_n(at.y + row * y_stride + column, y, n);
    }
}

/* The commonest operations have a loop of their own. The others choose once per vector. */
static void compute(const elementwise_arguments *p, block at) {
  switch (p->op) {
    case KEEP: compute_with(KEEP, 1, p, at); break;
    case ADD: compute_with(ADD, 2, p, at); break;
    case MUL: compute_with(MUL, 2, p, at); break;
    case MULTIPLY_ADD: compute_with(MULTIPLY_ADD, 3, p, at); break;
    case STANDARDIZE: compute_with(STANDARDIZE, 4, p, at); break;
    default: compute_with(p->op, p->d ? 4 : p->c ? 3 : p->b ? 2 : 1, p, at);
  }
}

static void elementwise(const elementwise_arguments *p, isize begin, isize end, worker *self) {
  const bool only_function = p->op == KEEP && p->a_strides[0] && p->low == -INFINITY && p->high == INFINITY;
  for (isize item = begin; item < end; item++) {
    patch at;
    find_patch(&at, &p->shape, item);
    float *y = p->y + patch_offset(&at, &p->shape, p->y_strides);
    operand a = operand_at(p->a, p->a_strides, &at, &p->shape);
    if (!only_function) {
      const operand b = operand_at(p->b, p->b_strides, &at, &p->shape);
      const operand c = operand_at(p->c, p->c_strides, &at, &p->shape);
      compute(p, (block){a, b, c, operand_at(p->d, p->d_strides, &at, &p->shape), y, at.rows, at.columns});
      if (p->function == IDENTITY) continue;
      a = (operand){y, p->y_strides[1], false};
    }
    map_rows(p->function, p->alpha, a.data, a.row_stride, y, p->y_strides[1], at.rows, at.columns);
  }
}

/* Between int32 and bytes, over dense memory. An item is an element. */
KERNEL(convert, conversion kind; const void *x; void *y;);

static void convert(const convert_arguments *p, isize begin, isize end, worker *self) {
  const void *restrict x = p->x;
  void *restrict y = p->y;
  if (p->kind == FROM_UNSIGNED_BYTE)
    for (isize i = begin; i < end; i++) ((int32_t *)y)[i] = ((const uint8_t *)x)[i];
  else if (p->kind == FROM_SIGNED_BYTE)
    for (isize i = begin; i < end; i++) ((int32_t *)y)[i] = ((const int8_t *)x)[i];
  else
    for (isize i = begin; i < end; i++) ((uint8_t *)y)[i] = (uint8_t)((const int32_t *)x)[i];
}
