/* Element-wise kernels that read or write bytes. Along the innermost loop, every tensor has a stride of one. */
#include "operations.h"

#include "../loops.h"
#include "results.h"

/* QUANTIZE    a / a_scale, of floats
   DEQUANTIZE  (a - a_zero) * a_scale
   TRANSLATE   table[a], which is not rounded
   MIX         as `mixture` says
   MULTIPLY    (a - a_zero) * (b - b_zero) * a_scale */
KERNEL(int8_elementwise,
  walk shape; byte_operation op; mixture mix; const byte *table; rounding last;
  const void *a; isize a_strides[MAX_RANK]; const byte *b; isize b_strides[MAX_RANK];
  void *y; isize y_strides[MAX_RANK];
);

typedef struct {
  mixture mix;
  rounding last;
  grid bounds;
  const void *a;
  const byte *b, *table;
  void *y;
} operands;

/* `a`, `b` and `y` are offsets. */
INLINE void strip(const operands *o, byte_operation op, isize a, isize b, isize y, isize n) {
  if (op == TRANSLATE) {
    vstore_bytes((byte *)o->y + y, vtranslate(vload_bytes((const byte *)o->a + a, n), o->table), n);
    return;
  }
  vi first[4], second[4];
  const int32_t a_zero = (int32_t)o->mix.a_zero, b_zero = (int32_t)o->mix.b_zero;
  vf x[4];
  if (op != QUANTIZE) load_strip(first, (const byte *)o->a + a, n);
  if (op == MIX || op == MULTIPLY) load_strip(second, o->b + b, n);
  UNROLL for (int i = 0; i < 4; i++) {
    const isize at = i * LANES;
    if (op == QUANTIZE) x[i] = at < n ? vload_n((const float *)o->a + a + at, n - at) / o->mix.a_scale : vsplat(0);
    else if (op == DEQUANTIZE) x[i] = vfloat(first[i] - a_zero) * o->mix.a_scale;
    else if (op == MIX) x[i] = vmix(&o->mix, vfloat(first[i]), vfloat(second[i]));
    else x[i] = vfloat(first[i] - a_zero) * vfloat(second[i] - b_zero) * o->mix.a_scale;
  }
  store_strip(x, &o->last, &o->bounds, o->y, y, n);
}

INLINE void compute_patch(const int8_elementwise_arguments *p, const patch *part, byte_operation op) {
  operands o = {p->mix, p->last, grid_for(&p->last), p->a, p->b, p->table, p->y};
  if (op == QUANTIZE || op == DEQUANTIZE) o.last.floats = op == DEQUANTIZE; /* as a constant */
  const isize columns = part->columns;
  isize a = patch_offset(part, &p->shape, p->a_strides), b = patch_offset(part, &p->shape, p->b_strides);
  isize y = patch_offset(part, &p->shape, p->y_strides);
  for (isize row = 0; row < part->rows; row++, a += p->a_strides[1], b += p->b_strides[1], y += p->y_strides[1])
    EACH_STRIP(columns, strip(&o, op, a + at, b + at, y + at, n));
}

static void int8_elementwise(const int8_elementwise_arguments *p, isize begin, isize end, worker *self) {
  for (isize item = begin; item < end; item++) {
    patch part;
    find_patch(&part, &p->shape, item);
    switch (p->op) {
      case QUANTIZE: compute_patch(p, &part, QUANTIZE); break;
      case DEQUANTIZE: compute_patch(p, &part, DEQUANTIZE); break;
      case TRANSLATE: compute_patch(p, &part, TRANSLATE); break;
      case MIX: compute_patch(p, &part, MIX); break;
      case MULTIPLY: compute_patch(p, &part, MULTIPLY); break;
    }
  }
}
