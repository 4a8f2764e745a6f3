/* What the kernels of squeeze-and-excite share, for work-groups of GROUP items.

   A work-group takes CHUNK vec4s of the channels of one image, and one of `bands` shares of its pixels. The range is
   (band, chunk, image). The first dense layer is linear, so each work-group applies it to its own sums, and leaves a
   part of the result in `partial`, which is [image][chunk][band][hidden, in whole vec4s]. */

#define CHUNK (GROUP < 8 ? GROUP : 8)
#define WORKERS (GROUP / CHUNK)
#define BANDED_KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define FIRST_CHANNEL (4 * CHUNK * (int)get_group_id(1))
#define OWN_CHANNEL (FIRST_CHANNEL + 4 * ((int)get_local_id(0) % CHUNK))
#define EACH_IN_BAND(i, count) \
  for (int i = (int)get_group_id(0) * WORKERS + (int)get_local_id(0) / CHUNK; i < (count); i += bands * WORKERS)

/* `weights` is [channel][hidden]. */
#define SQUEEZE_PARAMETERS int bands, int hidden, global const real *restrict weights, global float *partial

/* The first CHUNK items get the sums of `value` over the workers. The others get nothing of use. */
INLINE float4 over_workers(float4 value, local float4 *shared) {
  const int item = get_local_id(0);
  shared[item] = value;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item < CHUNK) {
    UNROLL for (int worker = 1; worker < WORKERS; worker++) value += shared[worker * CHUNK + item];
  }
  return value;
}

INLINE void project(float4 sum, local float4 *shared, int channels, SQUEEZE_PARAMETERS) {
  const int item = get_local_id(0), pitch = (hidden + 3) & ~3, chunks = (channels + 4 * CHUNK - 1) / (4 * CHUNK);
  sum = over_workers(sum, shared);
  if (item < CHUNK) shared[item] = first_lanes(sum, channels - OWN_CHANNEL);
  barrier(CLK_LOCAL_MEM_FENCE);
  const int part = ((int)get_group_id(2) * chunks + (int)get_group_id(1)) * bands + (int)get_group_id(0);
  for (int column = item; column < hidden; column += GROUP) {
    float4 products = 0.0f;
    UNROLL for (int i = 0; i < CHUNK; i++) {
      const int4 at = min((int4)(0, 1, 2, 3) + (FIRST_CHANNEL + 4 * i), (int4)(channels - 1)) * pitch + column;
      const float4 weight = (float4)(read_real(weights, at.s0), read_real(weights, at.s1), read_real(weights, at.s2),
                                     read_real(weights, at.s3));
      products = mad(shared[i], weight, products);
    }
    partial[part * pitch + column] = products.s0 + products.s1 + products.s2 + products.s3;
  }
}
