/* Element-wise operations of up to three operands, with broadcasting. */
#include "../loops.h"
#include "epilogue.h"
#include "operations.h"
#include "vmath.h"

typedef uint32_t vu __attribute__((vector_size(LANES * 4)));

/* y = function(clip(op(a, b, c))), on elements of four bytes. Along the columns an operand's stride is 0 or 1, and the
   output's is 1. The output may be one of the operands. */
KERNEL(elementwise,
  walk shape; operation op; float low, high; unary function; float alpha;
  const float *a, *b, *c; isize a_strides[MAX_RANK], b_strides[MAX_RANK], c_strides[MAX_RANK];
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
INLINE vi vtruncate(vf x) { return __builtin_convertvector(vselect(vabs(x) < 2147483648.0f, x, vsplat(-2147483648.0f)), vi); }

#define A read_operand(a, row, column, n)
#define B read_operand(b, row, column, n)
#define C read_operand(c, row, column, n)
#define EXACT(choice, expression)                                   \
  case choice:                                                      \
    for (isize row = 0; row < rows; row++)                          \
      for (isize column = 0; column < columns; column += LANES) {   \
        const isize n = columns - column;                           \
        vstore_n(y + row * y_stride + column, (vf)(expression), n); \
      }                                                             \
    break;
#define FLOAT(choice, expression) EXACT(choice, vclip(expression, low, high))
#define TRUTH(choice, expression) EXACT(choice, -(expression))

static void compute(const elementwise_arguments *p, operand a, operand b, operand c, float *y, isize rows, isize columns) {
  const isize y_stride = p->y_strides[1];
  const vf low = vsplat(p->low), high = vsplat(p->high);
  switch (p->op) {
    FLOAT(KEEP, A)
    FLOAT(ADD, A + B)
    FLOAT(SUB, A - B)
    FLOAT(MUL, A * B)
    FLOAT(DIV, A / B)
    FLOAT(FLOORDIV, each_lane(floorf, A / B))
    FLOAT(MOD, each_pair(float_mod, A, B))
    FLOAT(FMOD, each_pair(fmodf, A, B))
    FLOAT(POW, vpow(A, B))
    FLOAT(MIN, vmin(A, B))
    FLOAT(MAX, vmax(A, B))
    FLOAT(SQDIFF, (A - B) * (A - B))
    FLOAT(ATAN2, each_pair(atan2f, A, B))
    FLOAT(PRELU, vselect(A < 0.0f, A * B, A))
    FLOAT(MULTIPLY_ADD, A * B + C)
    FLOAT(INT_TO_FLOAT, __builtin_convertvector((vi)A, vf))
    TRUTH(EQ, A == B)
    TRUTH(NE, A != B)
    TRUTH(LT, A < B)
    TRUTH(LE, A <= B)
    TRUTH(GT, A > B)
    TRUTH(GE, A >= B)
    EXACT(SELECT, vselect((vi)A != 0, B, C))
    EXACT(TO_INT, vtruncate(A))
    EXACT(INT_ADD, (vu)A + (vu)B)
    EXACT(INT_SUB, (vu)A - (vu)B)
    EXACT(INT_MUL, (vu)A * (vu)B)
    EXACT(INT_DIV, each_int_pair(int_div, (vi)A, (vi)B))
    EXACT(INT_FLOORDIV, each_int_pair(int_floordiv, (vi)A, (vi)B))
    EXACT(INT_MOD, each_int_pair(int_mod, (vi)A, (vi)B))
    EXACT(INT_FMOD, each_int_pair(int_fmod, (vi)A, (vi)B))
    EXACT(INT_LOWER, vselect((vi)A < (vi)B, A, B))
    EXACT(INT_HIGHER, vselect((vi)A > (vi)B, A, B))
    TRUTH(INT_EQ, (vi)A == (vi)B)
    TRUTH(INT_NE, (vi)A != (vi)B)
    TRUTH(INT_LT, (vi)A < (vi)B)
    TRUTH(INT_LE, (vi)A <= (vi)B)
    TRUTH(INT_GT, (vi)A > (vi)B)
    TRUTH(INT_GE, (vi)A >= (vi)B)
    EXACT(INT_AND, (vi)A & (vi)B)
    EXACT(INT_OR, (vi)A | (vi)B)
    EXACT(INT_XOR, (vi)A ^ (vi)B)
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
      compute(p, a, operand_at(p->b, p->b_strides, &at, &p->shape), operand_at(p->c, p->c_strides, &at, &p->shape), y,
              at.rows, at.columns);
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
