/* What the kernels of squeeze-and-excite share, for work-groups of GROUP items.

   A work-group takes CHUNK vec4s of the channels of one image, and one of `bands` shares of its pixels. The range is
   (band, chunk, image). The first dense layer is linear, so each work-group applies it to its own sums, and leaves a
   part of the result in `partial`, which is [image][chunk][band][hidden, in whole vec4s].

   These kernels mostly wait for memory, so they ask for what they need ahead of their barriers. */

#define CHUNK (GROUP < 8 ? GROUP : 8)
#define WORKERS (GROUP / CHUNK)
#define BANDED_KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define FIRST_CHANNEL (4 * CHUNK * (int)get_group_id(1))
#define OWN_CHANNEL (FIRST_CHANNEL + 4 * (int)(get_local_id(0) % CHUNK))
#define WORKER ((int)(get_local_id(0) / CHUNK))
#define FIRST_IN_BAND ((int)get_group_id(0) * WORKERS + WORKER)
#define EACH_IN_BAND(i, count) for (int i = FIRST_IN_BAND; i < (count); i += bands * WORKERS)

/* `weights` is [vec4 of the channels][hidden][4], with zeros up to a whole chunk. */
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

INLINE void read_column(float4 *factors, int column, int hidden, global const real *restrict weights) {
  const int at = FIRST_CHANNEL * hidden + 4 * min(column, hidden - 1);
  UNROLL for (int i = 0; i < CHUNK; i++) factors[i] = load_vec4(weights, at + 4 * i * hidden);
}

/* `factors` has the item's first column of the weights. */
INLINE void project(float4 sum, float4 *factors, local float4 *shared, int channels, SQUEEZE_PARAMETERS) {
  const int item = get_local_id(0), pitch = (hidden + 3) & ~3, chunks = (uint)(channels + 4 * CHUNK - 1) / (4 * CHUNK);
  sum = over_workers(sum, shared);
  if (item < CHUNK) shared[item] = first_lanes(sum, channels - OWN_CHANNEL);
  barrier(CLK_LOCAL_MEM_FENCE);
  const int part = ((int)get_group_id(2) * chunks + (int)get_group_id(1)) * bands + (int)get_group_id(0);
  for (int column = item; column < hidden; column += GROUP) {
    if (column != item) read_column(factors, column, hidden, weights);
    float4 products = 0.0f;
    UNROLL for (int i = 0; i < CHUNK; i++) products = mad(shared[i], factors[i], products);
    partial[part * pitch + column] = products.s0 + products.s1 + products.s2 + products.s3;
  }
}
