/* Vectors of packed weights: all that the block kernels know of an instruction set, beside int8/bytes.h.

   A lane holds an octet of one column, which is eight unsigned codes, as two quads: those at the even places and those
   at the odd ones. At 4 bits they are the high and the low nibbles of one word, as in a file.

   vload_octets(p, apart, bits)    at 8 bits, the odd quads lie `apart` bytes after the even ones
   zero_code(bits)                 what the code of zero is after that load
   vdot_octets(sum, w, x, bits)    sum + each lane's dot product with the signed bytes at x: four even, then four odd
   vload_halves(p)                 LANES finite float16 numbers */
#pragma once

#include "../int8/bytes.h"

typedef struct {
  vi even, odd;
} octets;

#define SIGNED_BYTES ((byte)-1 < 1)

INLINE octets vload_octets(const uint8_t *p, isize apart, int bits) {
  const vi first = vload_quads(p);
  if (bits == 4) return (octets){first >> 4 & 0x0f0f0f0f, first & 0x0f0f0f0f};
  const int32_t signs = SIGNED_BYTES ? (int32_t)0x80808080 : 0;
  return (octets){first ^ signs, vload_quads(p + apart) ^ signs};
}

INLINE int32_t zero_code(isize bits) { return bits == 4 ? 8 : SIGNED_BYTES ? 0 : 128; }

INLINE vi vdot_octets(vi sum, octets w, const int8_t *x, int bits) {
  const vi even = vsplat_quad((const byte *)x), odd = vsplat_quad((const byte *)x + 4);
#if defined(X86) && !defined(VECTOR_DOT)
  if (bits == 4) { /* these products are too small to saturate 16 bits */
    const vs pairs =
      (vs)X86(maddubs_epi16, (native)w.even, (native)even) + (vs)X86(maddubs_epi16, (native)w.odd, (native)odd);
    return vdot(sum, (vi)pairs, (vi)((vs){0} + 1));
  }
#endif
  return vdot_quads(vdot_quads(sum, w.even, even), w.odd, odd);
}

INLINE vf vload_halves(const uint8_t *p) {
  typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
  const halves h = *(const halves *)p;
#if defined(X86) /* every processor with AVX2 has this, but the intrinsic needs a flag of its own */
  vf y;
  __asm__("vcvtph2ps %1, %0" : "=v"(y) : "vm"(h));
  return y;
#elif defined(VECTOR_NEON)
  return vcvt_f32_f16((float16x4_t)h);
#else
  /* A subnormal number is read as 2^-15 more than half of itself. */
  const vi bits = __builtin_convertvector(h, vi);
  const vf normal = (vf)(((bits & 0x7fff) << 13) + (112 << 23));
  const vf magnitude = vbelow(normal, 2.0f * normal - 0x1p-14f);
  return vselect(bits > 0x7fff, -magnitude, magnitude);
#endif
}
