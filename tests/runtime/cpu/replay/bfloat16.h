/* The two instructions of AVX512-BF16 that the kernels use, as Intel's manual defines them, for vectors of any width.
   `kernels/cpu/half/halves.h` includes this in a build whose BFLOAT16_MODEL names it.

   Both round to the nearest even and treat denormal numbers as zeros, whatever MXCSR says. */

typedef uint32_t vu __attribute__((vector_size(LANES * 4)));
typedef uint16_t short_vector __attribute__((vector_size(LANES * 2)));

INLINE vf without_denormals(vf x) { return vselect(((vi)x & 0x7f800000) == 0, (vf)((vi)x & INT32_MIN), x); }

/* A NaN is truncated and made quiet. */
INLINE short_vector to_bfloat16(vf x) {
  const vu bits = (vu)without_denormals(x), rounded = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector((vu)vselect(x != x, (vf)(bits | 0x400000), (vf)rounded) >> 16, short_vector);
}

/* The first source gives the upper half of the result. */
INLINE vh vcvtne2ps2bf16(vf first, vf second) {
  const short_vector halves[] = {to_bfloat16(second), to_bfloat16(first)};
  vh result;
  memcpy(&result, halves, sizeof result);
  return result;
}

INLINE vf fused(vf sum, vu a, vu b) {
  const vf x = without_denormals((vf)a), y = without_denormals((vf)b);
#if defined(VECTOR_AVX512)
  return without_denormals(_mm512_fmadd_ps(x, y, without_denormals(sum)));
#else
  sum = without_denormals(sum);
  for (int i = 0; i < LANES; i++) sum[i] = fmaf(x[i], y[i], sum[i]);
  return without_denormals(sum);
#endif
}

/* Each lane takes two fused multiply-adds: of the upper halves of its pairs, and then of the lower. */
static __attribute__((noinline, unused)) vf vdpbf16ps(vf sum, vh a, vh b) {
  return fused(fused(sum, (vu)a & 0xffff0000, (vu)b & 0xffff0000), (vu)a << 16, (vu)b << 16);
}
