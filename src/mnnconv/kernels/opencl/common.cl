/* What every program starts with. OpenCL C 1.2, with no extension unless a macro calls for one.

   A tensor comes as a pointer `x` and the position `x_at` of its first element. Positions and strides count elements.
   A vec4 is four neighbouring channels at a position that is a multiple of four. Where the channels do not fill the
   last vec4, its other lanes may hold anything.

   With HALF, tensors are stored in half precision. Arithmetic is in single precision unless a kernel says otherwise.
   With IMAGE, a `VEC4_SOURCE` is a one-dimensional image over its buffer, which reads through the texture cache. */

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")

#ifdef HALF
#define real half
#define read_real(x, at) vload_half(at, x)
#define write_real(y, at, value) vstore_half(value, at, y)
#ifdef __NV_CL_C_VERSION /* NVIDIA's own functions move one half at a time */
INLINE float2 from_halves(uint halves) {
  float low, high;
  __asm__("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
          : "=f"(low), "=f"(high) : "r"(halves));
  return (float2)(low, high);
}
INLINE uint to_halves(float2 pair) {
  uint halves;
  __asm__("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
          : "=r"(halves) : "f"(pair.s0), "f"(pair.s1));
  return halves;
}
INLINE float4 widened(uint2 halves) { return (float4)(from_halves(halves.s0), from_halves(halves.s1)); }
INLINE uint2 narrowed(float4 v) { return (uint2)(to_halves(v.lo), to_halves(v.hi)); }
#define load_vec4(x, at) widened(*(global const uint2 *)((x) + (at)))
#define write_vec4(y, at, value) *(global uint2 *)((y) + (at)) = narrowed(value)
#else
#define load_vec4(x, at) vloada_half4(0, (x) + (at))
#define write_vec4(y, at, value) vstorea_half4(value, 0, (y) + (at))
#endif
#else
#define real float
#define read_real(x, at) (x)[at]
#define write_real(y, at, value) (y)[at] = (value)
#define load_vec4(x, at) load_floats(x, at)
#define write_vec4(y, at, value) *(global float4 *)((y) + (at)) = (value)
#endif
#define load_floats(x, at) (*(global const float4 *)((x) + (at)))

#ifdef IMAGE
#define VEC4_SOURCE read_only image1d_buffer_t
#define read_vec4(x, at) read_imagef(x, (at) >> 2)
#else
#define VEC4_SOURCE global const real *restrict
#define read_vec4(x, at) load_vec4(x, at)
#endif

/* The positions in four tensors of turn `index` of up to eight nested loops, the innermost first.
   The last loop has a size of 0, which saves its division. */
INLINE int4 locate(int index, int8 sizes, int8 a, int8 b, int8 c, int8 d) {
  int4 at = 0;
#define LOOP(s)                                                          \
  {                                                                      \
    const int4 strides = (int4)(a.s, b.s, c.s, d.s);                     \
    if (sizes.s == 0) return at + index * strides;                       \
    const int outer = (uint)index / (uint)sizes.s;                       \
    at += (index - outer * sizes.s) * strides;                           \
    index = outer;                                                       \
  }
  LOOP(s0) LOOP(s1) LOOP(s2) LOOP(s3) LOOP(s4) LOOP(s5) LOOP(s6) LOOP(s7)
  return at;
}

/* An image is [batch, line, pixel, channel], and `spacing` holds the strides of the first three. */
INLINE int pixel_at(int4 spacing, int image, int line, int pixel) {
  return image * spacing.s0 + line * spacing.s1 + pixel * spacing.s2;
}

/* (image, line, pixel, channel) from an index that counts vec4s in a row-major tensor of `size` lines and pixels. */
INLINE int4 vec4_of(uint index, int2 size, int channels) {
  const uint vec4s = (channels + 3) >> 2, pixel = index / vec4s, line = pixel / size.s1, image = line / size.s0;
  return (int4)(image, line - image * size.s0, pixel - line * size.s1, 4 * (index - pixel * vec4s));
}

INLINE bool inside(int line, int pixel, int2 size) { return (uint)line < (uint)size.s0 && (uint)pixel < (uint)size.s1; }

/* For a vec4 that was read from a nearby place where its own is outside the image. Behind a condition, each read of a
   window would wait for the one before. */
INLINE float4 if_inside(bool seen, float4 vec4) { return seen ? vec4 : (float4)0.0f; }

INLINE float4 first_lanes(float4 vec4, int count) { return (int4)(0, 1, 2, 3) < count ? vec4 : (float4)0.0f; }

INLINE float lane_sum(float4 x) { return (x.s0 + x.s1) + (x.s2 + x.s3); }

/* Unlike fmax and fmin, these keep a NaN. They take scalars or vectors. */
#define higher(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define lower(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))

enum { IDENTITY, SIGMOID, TANH, SILU, GELU, GELU_TANH, HARDSWISH, LEAKY_RELU, ELU, ACTIVATIONS };

#ifdef HALF /* these err by far less than the rounding to halves that follows */
INLINE float4 sigmoid(float4 x) { return native_divide((float4)1.0f, 1.0f + native_exp(-x)); }

/* The normal distribution function, by formula 26.2.17 of Abramowitz and Stegun. */
INLINE float4 share_below(float4 x) {
  const float4 t = native_divide((float4)1.0f, 1.0f + 0.2316419f * fabs(x));
  const float4 later_terms = t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f));
  const float4 tail = t * (0.127414796f + t * (-0.142248368f + later_terms)) * native_exp(-0.5f * x * x);
  return x < 0.0f ? tail : 1.0f - tail;
}
#else
INLINE float4 sigmoid(float4 x) { return 1.0f / (1.0f + exp(-x)); }
INLINE float4 share_below(float4 x) { return 0.5f + 0.5f * erf(x * M_SQRT1_2_F); }
#endif

/* Out of line, because a kernel calls it for each vec4 of its tile. */
static __attribute__((noinline)) float4 activate(float4 x, int function, float alpha) {
  switch (function) {
    case SIGMOID: return sigmoid(x);
    case TANH: return tanh(x);
    case SILU: return x * sigmoid(x);
    case GELU: return x * share_below(x);
    case GELU_TANH: return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x));
    case HARDSWISH: return x * clamp(x + 3.0f, 0.0f, 6.0f) * (1.0f / 6);
    case LEAKY_RELU: return x < 0.0f ? x * alpha : x;
    case ELU: return x < 0.0f ? alpha * expm1(x) : x;
  }
  return x;
}

INLINE float4 activated(float4 v, int function, float alpha) {
  return function == IDENTITY ? v : activate(v, function, alpha);
}

INLINE float4 clipped(float4 v, float low, float high) {
  v = v < low ? (float4)low : v;
  return v > high ? (float4)high : v;
}

/* The epilogue of a layer: y = function(prelu(clip(sum + bias + residual) * scale + shift)).
   `starts` says where bias, scale, shift and slope lie in `vectors`: each pointer makes a launch dearer for the host.
   A stage is absent if its start is negative, or its pointer null. */
#define EPILOGUE_PARAMETERS                                                                                          \
  global real *y, int y_at, global const real *residual, int residual_at, global const float *vectors, int4 starts, \
  float low, float high, int function, float alpha

#define FINISH(sum, channel, y_offset, residual_offset)                          \
  {                                                                              \
    float4 added = sum;                                                          \
    if (starts.s0 >= 0) added += load_floats(vectors, starts.s0 + (channel));    \
    if (residual) added += load_vec4(residual, residual_at + (residual_offset)); \
    ACTIVATE(added, channel, y_offset);                                          \
  }

/* Its stages after the additions. */
#define ACTIVATE(added, channel, y_offset)                                                   \
  {                                                                                          \
    const int4 own = starts + (channel);                                                     \
    float4 v = clipped(added, low, high);                                                    \
    if (starts.s1 >= 0) v = v * load_floats(vectors, own.s1) + load_floats(vectors, own.s2); \
    if (starts.s3 >= 0) v = v < 0.0f ? v * load_floats(vectors, own.s3) : v;                 \
    write_vec4(y, y_at + (y_offset), activated(v, function, alpha));                         \
  }

/* The same for a kernel that makes an image of `y_size` lines and pixels. Its pixels are evenly spaced, as are the
   residual's; `p` is (image, line, pixel, channel). */
#define IMAGE_EPILOGUE_PARAMETERS EPILOGUE_PARAMETERS, int2 y_size, int y_pitch, int residual_pitch

#define FINISH_PIXEL(sum, p)                                                    \
  {                                                                             \
    const int row = ((p).s0 * y_size.s0 + (p).s1) * y_size.s1 + (p).s2;         \
    FINISH(sum, (p).s3, row * y_pitch + (p).s3, row * residual_pitch + (p).s3); \
  }

/* How a window slides over an image, each pair for lines and then for pixels. */
#define WINDOW_PARAMETERS int4 x_spacing, int2 x_size, int2 window, int2 stride, int2 dilation, int2 pad
