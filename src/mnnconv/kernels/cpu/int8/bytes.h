/* Vectors of bytes: all that the int8 kernels know of an instruction set. VECTOR_DOT says that it has a dot product,
   and VECTOR_MATRIX that it has a product of small matrices too.

   An activation is a `byte`, with the sign that the dot product wants; weights are always signed. A quad is four
   bytes in one 32-bit lane.

   vdot_quads(sum, x, w) sum + the dot product of each lane's quads, exactly
   vdot(sum, x, w)       the same with VECTOR_DOT; without, for two widened bytes in a lane, so a quad takes PARTS
   vmultiply_octets      sum + two rows of eight bytes times two such columns, as a row-major 2 x 2 matrix
   vwiden(p, n)          LANES bytes as integers, touching no memory beyond the first n
   vwiden_weights(p)     the same for LANES weights
   vload_piece           `size` bytes, a constant, but at most n; the rest of the vector is undefined
   vstore_piece          at most n bytes of piece number `index`, where the vector is cut into pieces of `size`
   vnarrow(x, grid)      four vectors of floats as one of bytes: clipped, rounded half to even, plus the zero point
   vinterleave(in, out)  quad i of `out` is byte i of each of the four in `in`
   vtranslate(x, table)  each byte as an index, without its sign, into 256 others */
#pragma once

#include "../vector.h"

#if defined(VECTOR_NEON)
typedef int8_t byte;
#else
typedef uint8_t byte;
#endif

#define BYTES (4 * LANES)

typedef byte vb __attribute__((vector_size(BYTES)));
typedef int32_t unaligned_vi __attribute__((vector_size(BYTES), aligned(1), may_alias));
typedef int16_t vs __attribute__((vector_size(BYTES)));
typedef uint16_t vus __attribute__((vector_size(BYTES)));

/* Adding this to a float of less than 2^22 rounds it to a whole number, which is then the sum's low bits. */
#define ROUNDER 12582912.0f

/* The limits are whole numbers of steps from the zero point. */
typedef struct {
  vf low, high;
  vs zero;
  vb lowest;
} grid;

INLINE grid grid_of(float low, float high, isize zero) {
  return (grid){vsplat(low), vsplat(high), (vs){0} + (int16_t)zero, (vb){0} + (byte)((isize)low + zero)};
}

INLINE vf vfloat(vi x) { return __builtin_convertvector(x, vf); }
INLINE vi vload_quads(const void *p) { return *(const unaligned_vi *)p; }

INLINE vi vsplat_quad(const byte *p) {
  int32_t quad;
  memcpy(&quad, p, sizeof quad);
  return (vi){0} + quad;
}

#if defined(VECTOR_AVX512)
#define X86(name, ...) _mm512_##name(__VA_ARGS__)
typedef __m512i native;

INLINE uint64_t first_bytes(isize n) { return n >= 64 ? ~0ull : (1ull << n) - 1; }
INLINE vb vload_piece(const byte *p, int size, isize n) {
  if (size == 16) return (vb)_mm512_castsi128_si512(_mm_maskz_loadu_epi8(first_bytes(n), p));
  if (size == 32) return (vb)_mm512_castsi256_si512(_mm256_maskz_loadu_epi8(first_bytes(n), p));
  return (vb)_mm512_maskz_loadu_epi8(first_bytes(n), p);
}

INLINE vi vwiden(const byte *p, isize n) { return (vi)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first_bytes(n), p)); }

INLINE void vstore_piece(byte *p, vb v, int index, int size, isize n) {
  const native x = (native)v;
  if (size == 16) {
    const __m128i piece = index == 0   ? _mm512_castsi512_si128(x)
                          : index == 1 ? _mm512_extracti32x4_epi32(x, 1)
                          : index == 2 ? _mm512_extracti32x4_epi32(x, 2)
                                       : _mm512_extracti32x4_epi32(x, 3);
    _mm_mask_storeu_epi8(p, first_bytes(n), piece);
  } else if (size == 32) {
    _mm256_mask_storeu_epi8(p, first_bytes(n), index ? _mm512_extracti64x4_epi64(x, 1) : _mm512_castsi512_si256(x));
  } else {
    _mm512_mask_storeu_epi8(p, first_bytes(n), x);
  }
}

/* Packs and unpacks work within 128 bits. These put the quads in order after the one, and before the other. */
INLINE native after_packing(native x) {
  return _mm512_permutexvar_epi32((native)(vi){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}, x);
}
INLINE native before_unpacking(native x) { return after_packing(x); }

#else
INLINE vb vload_piece(const byte *p, int size, isize n) {
  typedef int64_t words __attribute__((vector_size(BYTES)));
  if (__builtin_expect(n < size, 0)) {
    vb part = {0};
    memcpy(&part, p, (size_t)n);
    return part;
  }
  if (size == BYTES) return (vb)vload_quads(p);
  int64_t word[2] = {0};
  memcpy(word, p, (size_t)size);
  return (vb)(words){word[0], word[1]};
}

INLINE void vstore_piece(byte *p, vb v, int index, int size, isize n) {
  const vb spilled = v;
  if (__builtin_expect(n >= size, 1)) memcpy(p, (const byte *)&v + index * size, (size_t)size);
  else memcpy(p, (const byte *)&spilled + index * size, (size_t)n);
}

INLINE vi vwiden(const byte *p, isize n) {
  byte part __attribute__((vector_size(LANES))) = {0};
  if (__builtin_expect(n >= LANES, 1)) memcpy(&part, p, LANES);
  else memcpy(&part, p, (size_t)n);
#if defined(VECTOR_AVX2)
  return (vi)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)part));
#else
  return __builtin_convertvector(part, vi);
#endif
}
#endif

#if defined(VECTOR_AVX2)
#define X86(name, ...) _mm256_##name(__VA_ARGS__)
typedef __m256i native;

INLINE native after_packing(native x) { return _mm256_permutevar8x32_epi32(x, (native)(vi){0, 4, 1, 5, 2, 6, 3, 7}); }
INLINE native before_unpacking(native x) {
  return _mm256_permutevar8x32_epi32(x, (native)(vi){0, 2, 4, 6, 1, 3, 5, 7});
}
#endif

#if defined(X86)
INLINE vb vhigher(vb a, vb b) { return (vb)X86(max_epu8, (native)a, (native)b); }
INLINE vb vzip_bytes(vb a, vb b, bool high) {
  return (vb)(high ? X86(unpackhi_epi8, (native)a, (native)b) : X86(unpacklo_epi8, (native)a, (native)b));
}
INLINE vi vzip_pairs(vb a, vb b, bool high) {
  return (vi)(high ? X86(unpackhi_epi16, (native)a, (native)b) : X86(unpacklo_epi16, (native)a, (native)b));
}

/* What is too low for 32 bits converts to the lowest integer, and the packs saturate. */
INLINE vb vnarrow(const vf x[4], const grid *g) {
  native whole[4], halves[2];
  UNROLL for (int i = 0; i < 4; i++) whole[i] = X86(cvtps_epi32, vbelow(g->high, x[i]));
  UNROLL for (int i = 0; i < 2; i++)
    halves[i] = X86(adds_epi16, X86(packs_epi32, whole[2 * i], whole[2 * i + 1]), (native)g->zero);
  return vhigher((vb)after_packing(X86(packus_epi16, halves[0], halves[1])), g->lowest);
}

#elif defined(VECTOR_NEON)
INLINE vb vhigher(vb a, vb b) { return vmaxq_s8(a, b); }
INLINE vb vzip_bytes(vb a, vb b, bool high) { return high ? vzip2q_s8(a, b) : vzip1q_s8(a, b); }
INLINE vi vzip_pairs(vb a, vb b, bool high) { return (vi)(high ? vzip2q_s16((vs)a, (vs)b) : vzip1q_s16((vs)a, (vs)b)); }

INLINE vb vnarrow(const vf x[4], const grid *g) {
  int16x4_t whole[4];
  int8x8_t halves[2];
  UNROLL for (int i = 0; i < 4; i++) whole[i] = vqmovn_s32(vcvtnq_s32_f32(vbelow(g->high, x[i])));
  UNROLL for (int i = 0; i < 2; i++)
    halves[i] = vqmovn_s16(vqaddq_s16(vcombine_s16(whole[2 * i], whole[2 * i + 1]), g->zero));
  return vhigher(vcombine_s8(halves[0], halves[1]), g->lowest);
}

#else
#define ZIP(i) a[i], b[i], a[i + 1], b[i + 1], a[i + 2], b[i + 2], a[i + 3], b[i + 3]

INLINE vb vhigher(vb a, vb b) { return ((vb)(a > b) & a) | ((vb)(a <= b) & b); }
INLINE vb vzip_bytes(vb a, vb b, bool high) {
  return high ? (vb){ZIP(8), ZIP(12)} : (vb){ZIP(0), ZIP(4)};
}
INLINE vi vzip_pairs(vb first, vb second, bool high) {
  const vs a = (vs)first, b = (vs)second;
  return (vi)(high ? (vs){ZIP(4)} : (vs){ZIP(0)});
}

INLINE vb vnarrow(const vf x[4], const grid *g) {
  typedef int32_t all_lanes __attribute__((vector_size(4 * BYTES)));
  all_lanes whole;
  UNROLL for (int i = 0; i < 4; i++) {
    const vf rounded = vclip(x[i], g->low, g->high) + ROUNDER;
    memcpy((vf *)&whole + i, &rounded, sizeof rounded);
  }
  return __builtin_convertvector(whole, vb) + (byte)g->zero[0];
}
#endif

INLINE vi vwiden_weights(const int8_t *p) {
#if defined(VECTOR_AVX512)
  return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)p));
#elif defined(VECTOR_AVX2)
  return (vi)_mm256_cvtepi8_epi32(_mm_loadu_si64(p));
#else
  return (vi){p[0], p[1], p[2], p[3]};
#endif
}

INLINE vb vload_bytes(const byte *p, isize n) { return vload_piece(p, BYTES, n); }
INLINE void vstore_bytes(byte *p, vb v, isize n) { vstore_piece(p, v, 0, BYTES, n); }

INLINE void vinterleave(vb in[4], vi out[4]) {
#if defined(X86)
  UNROLL for (int i = 0; i < 4; i++) in[i] = (vb)before_unpacking((native)in[i]);
#endif
  UNROLL for (int i = 0; i < 4; i++)
    out[i] = vzip_pairs(vzip_bytes(in[0], in[1], i / 2), vzip_bytes(in[2], in[3], i / 2), i % 2);
}

/* The sums on x86 are in assembly, because GCC copies them around each intrinsic and then runs out of registers. */
#if defined(VECTOR_DOT)
#define PARTS 1

INLINE vi vdot(vi sum, vi x, vi w) {
#if defined(VECTOR_AVX512)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
#elif defined(VECTOR_AVX2)
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
#else
  sum = vdotq_s32(sum, (vb)x, (vb)w);
#endif
  return sum;
}

INLINE vi vdot_quads(vi sum, vi x, vi w) { return vdot(sum, x, w); }

#if defined(VECTOR_MATRIX)
INLINE vb vload_octets(const byte *upper, const byte *lower) { return vcombine_s8(vld1_s8(upper), vld1_s8(lower)); }

INLINE vi vmultiply_octets(vi sum, vb rows, vi columns) {
  __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(rows), "w"(columns));
  return sum;
}

/* One row of two such sums side by side. */
INLINE vi vjoin_row(vi left, vi right, bool lower) {
  const int64x2_t a = (int64x2_t)left, b = (int64x2_t)right;
  return (vi)(lower ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
}
#endif

#else
#define PARTS 2

/* The product of two bytes fits in 16 bits. x86's own would saturate the sum of each pair. */
INLINE vi vdot(vi sum, vi x, vi w) {
#if defined(X86)
  vi pairs;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(x), "v"(w));
  return sum;
#elif defined(VECTOR_NEON)
  return vpadalq_s16(sum, (vs)x * (vs)w);
#else
  typedef uint32_t vu __attribute__((vector_size(BYTES)));
  const vi products = (vi)((vs)x * (vs)w);
  return sum + (products >> 16) + ((vi)((vu)products << 16) >> 16);
#endif
}

/* The even or the odd bytes, in 16 bits. */
INLINE vi vpart(vi quads, bool odd, bool is_signed) {
  return is_signed ? (vi)((vs)((vus)quads << 8 * !odd) >> 8) : (vi)((vus)quads >> 8 * odd & 255);
}

INLINE vi vdot_quads(vi sum, vi x, vi w) {
  UNROLL for (int odd = 0; odd < 2; odd++) sum = vdot(sum, vpart(x, odd, (byte)-1 < 1), vpart(w, odd, true));
  return sum;
}
#endif

INLINE vb vtranslate(vb x, const byte *table) {
#if defined(VECTOR_AVX512)
  /* The table is 128 pairs. A byte's upper seven bits pick one, and its lowest bit picks within that. */
  const native *t = (const native *)table;
  native found[2];
  UNROLL for (int odd = 0; odd < 2; odd++) {
    const vus index = (vus)x >> 8 * odd;
    const native pair = (native)(index >> 1);
    const native lower = _mm512_permutex2var_epi16(_mm512_loadu_si512(t), pair, _mm512_loadu_si512(t + 1));
    const native upper = _mm512_permutex2var_epi16(_mm512_loadu_si512(t + 2), pair, _mm512_loadu_si512(t + 3));
    const native both = _mm512_mask_blend_epi16(_mm512_test_epi16_mask(pair, _mm512_set1_epi16(64)), lower, upper);
    found[odd] = _mm512_srlv_epi16(both, (native)((index & 1) << 3));
  }
  return (vb)(((vus)found[0] & 255) | (vus)found[1] << 8);
#elif defined(VECTOR_NEON)
  vb y = {0};
  UNROLL for (int i = 0; i < 256; i += 64) y = vqtbx4q_s8(y, vld1q_s8_x4(table + i), (uint8x16_t)x - (uint8_t)i);
  return y;
#else
  UNROLL for (int i = 0; i < BYTES; i++) x[i] = table[x[i]];
  return x;
#endif
}
